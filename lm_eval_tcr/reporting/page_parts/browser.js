// The list of transcripts. All that it shows follows from the address, as in
// "#transcripts?task=objc_4&change=chain+fixed". A control only changes the address.

const PAGE_ROWS = 10;
const ANCHOR = "#transcripts";
// The fields of one run's cell in a row of the index. The first three are numbers of words.
const FIELDS = { status: 0, type: 1, reader: 2, answer: 3, chain: 4 };
const WORDED = ["status", "type", "reader"];
const CONTROLS = ["left", "right", "task", "change", ...WORDED, "side", "search"];
const byId = (id) => document.getElementById(id);
const index = JSON.parse(byId("index").textContent);
const words = index.words.map((word) => word?.replaceAll("_", " "));
const rows = index.rows.map(([task, id, turn, ...cells], number) => ({ task, id, turn, cells, number }));
const DEFAULTS = { left: index.runs[0], right: index.runs[1] ?? "", page: "1" };
const chunks = new Map();
let drawings = 0;

function viewOf(hash) {
  const query = new URLSearchParams(hash.startsWith(`${ANCHOR}?`) ? hash.slice(ANCHOR.length) : "");
  const names = [...CONTROLS, "page", "id", "response"];
  return Object.fromEntries(names.map((name) => [name, query.get(name) ?? DEFAULTS[name] ?? ""]));
}

function addressOf(view) {
  const given = Object.entries(view).filter(([name, value]) => `${value}` !== (DEFAULTS[name] ?? ""));
  return given.length ? `${ANCHOR}?${new URLSearchParams(given)}` : ANCHOR;
}

function go(view) {
  if (addressOf(view) !== location.hash) history.pushState(null, "", addressOf(view));
  show();
}

function unpack(number) {
  const packed = atob(byId(`chunk-${number}`).textContent);
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function textsOf({ number }) {
  const chunk = Math.floor(number / index.chunkRows);
  if (!chunks.has(chunk)) chunks.set(chunk, unpack(chunk));
  const [question, target, ...samples] = (await chunks.get(chunk))[number % index.chunkRows];
  return { question, target, samples };
}

function changes([left, right]) {
  return ["answer", "chain"].flatMap((name) => {
    const [before, after] = [left?.[FIELDS[name]], right?.[FIELDS[name]]];
    if (before == null || after == null || before === after) return [];
    return [`${name} ${after > before ? "fixed" : "broken"}`];
  });
}

const isInTask = (row, name) => !name || [index.tasks[row.task], index.families[row.task]].includes(name);

function filtered(view, runs) {
  const fits = (cell) => cell && WORDED.every((name) => !view[name] || words[cell[FIELDS[name]]] === view[name]);
  return rows.filter((row) => {
    if (view.id && (row.id !== view.id || (view.response && row.turn !== +view.response))) return false;
    const cells = runs.map((run) => row.cells[run]);
    const asked = { left: cells.slice(0, 1), right: cells.slice(1) }[view.side] ?? cells;
    return isInTask(row, view.task) && asked.some(fits) && (!view.change || changes(cells).includes(view.change));
  });
}

async function searched(candidates, runs, pattern) {
  const texts = await Promise.all(candidates.map(textsOf));
  const has = (text) => text && text.search(pattern) >= 0;
  const isIn = (sample) => has(sample?.pieces?.map(([piece]) => piece).join("")) || has(sample?.focus);
  return candidates.filter(
    (row, n) => has(row.id) || has(texts[n].question) || runs.some((run) => isIn(texts[n].samples[run])),
  );
}

// A value that the address names is offered even if nothing has it, so no filter is ever hidden.
function setControls(view, runs) {
  const fill = (id, blank, values) => {
    const options = [...new Set([...values, view[id]])].filter(Boolean).map((v) => new Option(v, v));
    byId(id).replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
  };
  fill("left", null, index.runs);
  fill("right", "none", index.runs);
  fill("task", "all", index.tasks.flatMap((task, n) => [index.families[n], task]));
  const cells = rows.filter((row) => isInTask(row, view.task)).flatMap((row) => row.cells);
  for (const name of WORDED) {
    const used = new Set(cells.map((cell) => cell && words[cell[FIELDS[name]]]));
    fill(name, "any", [...used].filter(Boolean).sort());
  }
  for (const id of CONTROLS) byId(id).value = view[id];
  for (const id of ["side", "change"]) byId(id).disabled = runs.length < 2;
}

function cardOf(row, { question, target, samples }, view, runs) {
  const side = (run) => ({
    run: index.runs[run],
    ...Object.fromEntries(WORDED.map((name) => [name, words[row.cells[run]?.[FIELDS[name]]]])),
    sample: samples[run],
    absence: row.turn > 1 ? `This run has no response ${row.turn} to the problem.` : "Not run.",
  });
  return card({
    name: row.turn ? `${row.id}, response ${row.turn}` : row.id,
    address: addressOf({ left: view.left, right: view.right, id: row.id, response: row.turn || "" }),
    changes: changes(runs.map((run) => row.cells[run])),
    question, target, sides: runs.map(side),
  });
}

function setPager(view, page, pages, matching) {
  const count = (number) => number.toLocaleString("en");
  const problems = new Set(matching.map((row) => row.id)).size;
  const spread = problems < matching.length ? `, in ${count(problems)} problem${problems > 1 ? "s" : ""}` : "";
  byId("count").textContent = `${count(matching.length)} matching${spread}`;
  byId("pages").textContent = `of ${count(pages)}`;
  byId("page").value = page;
  byId("previous").disabled = page === 1;
  byId("next").disabled = byId("more").hidden = page === pages;
  byId("more").href = addressOf({ ...view, page: page + 1 });
  const unfiltered = addressOf({ left: view.left, right: view.right });
  byId("all").href = unfiltered;
  byId("all").hidden = addressOf({ ...view, page: 1 }) === unfiltered;
}

function openPanes(pattern) {
  const found = new Highlight();
  for (const article of byId("rows").children) {
    const texts = pattern ? [...article.querySelectorAll(".line, .question")] : [];
    const hits = texts.filter((text) => rangesIn(text, pattern).map((range) => found.add(range)).length);
    const place = hits.find((text) => text.matches(".line")) ?? placeThatMatters(article);
    if (place) showStep(place);
  }
  CSS.highlights.set("found", found);
}

async function show() {
  const [view, drawing] = [viewOf(location.hash), ++drawings];
  if (!index.runs.includes(view.left)) view.left = DEFAULTS.left;
  if (!index.runs.includes(view.right)) view.right = view.change = view.side = "";
  const runs = [view.left, view.right].filter(Boolean).map((name) => index.runs.indexOf(name));
  setControls(view, runs);
  if (location.hash.startsWith(ANCHOR)) byId("to-transcripts").href = addressOf(view);
  byId("rows").setAttribute("aria-busy", "true");
  const pattern = view.search && new RegExp(view.search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  let matching = filtered(view, runs);
  if (pattern) {
    byId("count").textContent = "Searching";
    matching = await searched(matching, runs, pattern);
  }
  const pages = Math.max(1, Math.ceil(matching.length / PAGE_ROWS));
  const page = Math.min(pages, Math.max(1, Math.floor(view.page) || 1));
  const shown = matching.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  const texts = await Promise.all(shown.map(textsOf));
  if (drawing !== drawings) return;
  byId("rows").replaceChildren(...shown.map((row, n) => cardOf(row, texts[n], view, runs)));
  setPager(view, page, pages, matching);
  openPanes(pattern);
  byId("rows").setAttribute("aria-busy", "false");
}

const turnTo = (page) => go({ ...viewOf(location.hash), page });
byId("filters").onchange = () => go(Object.fromEntries(CONTROLS.map((id) => [id, byId(id).value])));
byId("filters").onsubmit = (event) => event.preventDefault();
byId("search").onsearch = byId("filters").onchange; // Its cross clears it without a change.
byId("page").onchange = () => turnTo(byId("page").value);
byId("previous").onclick = () => turnTo(Number(byId("page").value) - 1);
byId("next").onclick = () => turnTo(Number(byId("page").value) + 1);

// No element has such an address, so the browser doesn't scroll to it by itself.
async function arrive() {
  await show();
  if (!location.hash.startsWith(`${ANCHOR}?`)) return;
  (viewOf(location.hash).id ? document.querySelector(".pager") : byId("transcripts")).scrollIntoView();
}
addEventListener("hashchange", arrive);
addEventListener("click", ({ target }) => {
  const address = target.closest("a")?.hash;
  if (address?.startsWith(ANCHOR) && address === location.hash) arrive();
});
arrive();
