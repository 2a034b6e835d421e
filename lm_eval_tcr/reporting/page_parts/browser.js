"use strict";
// Text from a model or a user enters the page only as text nodes, through `element`.

const PAGE_ROWS = 10;
// The fields of one run's cell in a row of the index.
const FIELDS = { status: 0, type: 1, answer: 2, chain: 3 };
const byId = (id) => document.getElementById(id);
const index = JSON.parse(byId("index").textContent);
const chunks = new Map();
let matching = [];
let drawings = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) if (child) made.append(child);
  return made;
}

function fill(id, entries) {
  byId(id).replaceChildren(...entries.map(([value, text]) => new Option(text, value)));
}

function unpack(number) {
  const bytes = Uint8Array.from(atob(byId(`chunk-${number}`).textContent), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

async function textsOf(row) {
  const number = Math.floor(row / index.chunkRows);
  if (!chunks.has(number)) chunks.set(number, unpack(number));
  return (await chunks.get(number))[row % index.chunkRows];
}

function shownRuns() {
  return ["left", "right"].map((id) => byId(id).value).filter(Boolean).map(Number);
}

function changes([left, right]) {
  return ["answer", "chain"].flatMap((name) => {
    const [before, after] = [left?.[FIELDS[name]], right?.[FIELDS[name]]];
    if (before == null || after == null || before === after) return [];
    return [`${name} ${after > before ? "fixed" : "broken"}`];
  });
}

function filter() {
  const runs = shownRuns();
  for (const id of ["side", "change"]) byId(id).disabled = runs.length < 2;
  const [task, status, type, side, change] = ["task", "status", "type", "side", "change"].map(
    (id) => (byId(id).disabled ? "" : byId(id).value),
  );
  const fits = (cell) =>
    cell &&
    (!status || cell[FIELDS.status] === Number(status)) &&
    (!type || cell[FIELDS.type] === Number(type));
  matching = [];
  index.rows.forEach((row, number) => {
    if (task && row[0] !== Number(task)) return;
    const cells = runs.map((run) => row[1 + run]);
    const asked = { left: cells.slice(0, 1), right: cells.slice(1) }[side] ?? cells;
    if (asked.some(fits) && (!change || changes(cells).includes(change))) matching.push(number);
  });
  turnTo(1);
}

async function turnTo(wanted) {
  const pages = Math.max(1, Math.ceil(matching.length / PAGE_ROWS));
  const page = Math.min(pages, Math.max(1, Math.floor(wanted) || 1));
  const [drawing, runs] = [++drawings, shownRuns()];
  byId("rows").setAttribute("aria-busy", "true");
  byId("page").value = page;
  byId("previous").disabled = page === 1;
  byId("next").disabled = page === pages;
  const rows = matching.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  const texts = await Promise.all(rows.map(textsOf));
  if (drawing !== drawings) return;
  byId("rows").replaceChildren(...rows.map((row, n) => card(index.rows[row], texts[n], runs)));
  for (const mark of byId("rows").querySelectorAll("pre.text mark:first-of-type")) {
    const text = mark.closest("pre");
    text.scrollTop = mark.offsetTop - text.clientHeight / 2;
  }
  byId("count").textContent = `of ${pages}; ${matching.length.toLocaleString("en")} matching`;
  byId("rows").setAttribute("aria-busy", "false");
}

function tag(text, good) {
  return text && element("span", `tag ${good ? "good" : "bad"}`, text);
}

function card([task, ...cells], [label, question, target, ...responses], runs) {
  const tags = changes(runs.map((run) => cells[run])).map((c) => tag(c, c.endsWith("fixed")));
  const name = label.startsWith(index.tasks[task]) ? label : `${index.tasks[task]}, ${label}`;
  const header = element(
    "header", "", element("strong", "", name), ...tags,
    element("pre", "question", question), element("div", "dim", `Target: ${target}`),
  );
  const sides = runs.map((run) => response(index.runs[run], cells[run], responses[run]));
  return element("article", "", header, element("div", "sides", ...sides));
}

function response(run, cell, sample) {
  const box = element("div", "response", element("strong", "", run));
  if (!cell) return element("div", "response", ...box.childNodes, element("p", "dim", "Not run."));
  const status = index.words[cell[FIELDS.status]];
  if (status) box.append(tag(status.replace("_", " "), status === "correct"));
  const facts = [
    sample.answer && `Answer: ${sample.answer}`,
    sample.score,
    sample.reader && `Reader: ${sample.reader}`,
    sample.stop === "length" && "Ran out of tokens",
  ];
  box.append(element("div", "dim", facts.filter(Boolean).join(". ")));
  for (const [error, note] of [[sample.retracted, "Taken back"], [sample.error, ""]]) {
    const { hop, type, name, expected, found } = error;
    if (!name) continue;
    const title = [note, hop && `hop ${hop}`, type && `type ${type}`, name.replaceAll("_", " ")]
      .filter(Boolean).join(", ");
    box.append(element(
      "p", "finding", `${title[0].toUpperCase()}${title.slice(1)}: expected `,
      element("code", "good", expected || "nothing"), ", found ", element("code", "bad", found),
    ));
  }
  const table = interventions(sample.triggers);
  if (sample.pieces) box.append(markedText(sample, table));
  if (sample.triggers.length) box.append(table);
  if (sample.focus) box.append(element("p", "", `${sample.focus}.`));
  return box;
}

const quoted = (text) => JSON.stringify(text);

function votesOf({ heads, votes }) {
  return votes.map((vote, n) => `${heads[n] ?? "vote"} ${quoted(vote)}`).join(", ");
}

function interventions(triggers) {
  const row = (tag, cells) => element("tr", "", ...cells.map((text) => element(tag, "", text)));
  const table = element("table", "", row("th", ["entropy", "heads and votes", "before", "after"]));
  for (const trigger of triggers) {
    const after = element("span", trigger.changed ? "trigger changed" : "", quoted(trigger.after));
    const entropy = trigger.entropy.toFixed(2);
    table.append(row("td", [entropy, votesOf(trigger), quoted(trigger.before), after]));
  }
  const changed = triggers.filter((trigger) => trigger.changed).length;
  const summary = `Interventions: ${triggers.length}, of which ${changed} changed the token`;
  return element("details", "", element("summary", "", summary), element("div", "scroll", table));
}

function markedText({ pieces, triggers }, table) {
  const text = element("pre", "text");
  for (const [piece, wrong, number] of pieces) {
    let node = piece;
    if (number >= 0) {
      const trigger = triggers[number];
      node = element("span", trigger.changed ? "trigger changed" : "trigger", piece);
      const change = `entropy ${trigger.entropy.toFixed(2)}; was ${quoted(trigger.before)}`;
      node.title = `${change}\n${votesOf(trigger)}`;
      node.onclick = () => {
        const rows = [...table.querySelectorAll("tr")];
        table.open = true;
        rows.forEach((row, n) => row.classList.toggle("chosen", n === number + 1));
        rows[number + 1].scrollIntoView({ block: "nearest" });
      };
    }
    text.append(wrong ? element("mark", "", node) : node);
  }
  return text;
}

// Statuses and types that occur in the chosen task, since each family has its own types.
function offerWords() {
  const task = byId("task").value;
  const rows = index.rows.filter((row) => !task || row[0] === Number(task));
  for (const name of ["status", "type"]) {
    const chosen = byId(name).value;
    const used = new Set(rows.flatMap((row) => row.slice(1).map((cell) => cell?.[FIELDS[name]])));
    const entries = [...used].filter(Boolean).map((n) => [n, index.words[n].replace("_", " ")]);
    fill(name, [["", "any"], ...entries.sort((a, b) => a[1].localeCompare(b[1]))]);
    if (used.has(Number(chosen))) byId(name).value = chosen;
    if (byId(name).selectedIndex < 0) byId(name).value = "";
  }
}

fill("left", [...index.runs.entries()]);
fill("right", [["", "none"], ...index.runs.entries()]);
fill("task", [["", "all"], ...index.tasks.entries()]);
byId("right").value = index.runs.length > 1 ? 1 : "";
byId("task").onchange = offerWords;
byId("filters").onchange = filter;
byId("page").onchange = () => turnTo(Number(byId("page").value));
byId("previous").onclick = () => turnTo(Number(byId("page").value) - 1);
byId("next").onclick = () => turnTo(Number(byId("page").value) + 1);
offerWords();
filter();
