// One problem, with a response from each of the runs that are shown.

const READERS = {
  template: "Read by the template",
  claims: "Read by its claims, since it is in other words",
  neither: "Neither reader could follow it",
};
const quoted = (text) => JSON.stringify(text);

function tag(text, good) {
  return text && element("span", `tag ${good ? "good" : "bad"}`, text);
}

function linkButton(text, onclick) {
  return Object.assign(element("button", "link", text), { onclick });
}

function card({ name, address, changes, question, target, sides }) {
  const link = Object.assign(element("a", "", element("strong", "", name)), { href: address });
  link.title = "The address of this transcript";
  const header = element(
    "header", "", link, ...changes.map((change) => tag(change, change.endsWith("fixed"))),
    ...questionParts(question), element("div", "dim", `Target: ${target}`),
  );
  return element("article", "", header, element("div", "sides", ...sides.map(response)));
}

// Code that opens a question is the same in every problem, so what is asked of it comes first.
function questionParts(question) {
  const [, code, asked] = question.match(/^(.{0,40}\s*```[^]*?```)\s*(\S[^]*)$/) ?? [];
  const folded = code && element("details", "", element("summary", "", "The code that it asks about"));
  folded?.append(element("pre", "", code));
  return [element("pre", "question", asked ?? question), folded];
}

// Its three parts line up with those of the response beside it.
function response({ run, status, reader, sample, absence }) {
  const head = element("div", "", element("strong", "", run));
  if (!sample) return element("div", "response", head, element("p", "dim", absence));
  const isEmpty = sample.pieces?.every(([piece]) => !piece.trim());
  const text = sample.pieces && !isEmpty ? pane(sample) : null;
  if (text && sample.error.hop) text.dataset.hop = sample.error.hop;
  const facts = [
    sample.answer && `Answer: ${sample.answer}`,
    sample.score,
    !isEmpty && READERS[reader],
    sample.stop === "length" && "Ran out of tokens",
  ];
  const parts = [
    tag(status, status === "correct"), tag(isEmpty && "empty"),
    tag(sample.stood_aside && "focus stood aside"),
    element("div", "dim", facts.filter(Boolean).join(". ")),
    finding(sample.retracted, "Taken back"), finding(sample.error, "", text?.querySelector("mark")),
  ];
  head.append(...parts.filter(Boolean));
  const body = text ?? element("p", "dim", isEmpty ? "The response is empty." : "No text was written.");
  const foot = element(
    "div", "",
    sample.triggers.length && interventions(sample.triggers, text),
    sample.focus && element("p", "dim", `${sample.focus}. It has no single interventions to mark.`),
  );
  return element("div", "response", head, body, foot);
}

function finding({ hop, type, name, expected, found }, note, mark) {
  if (!name) return null;
  const words = [note, hop && `hop ${hop}`, type && `type ${type}`, name.replaceAll("_", " ")]
    .filter(Boolean).join(", ");
  const title = words[0].toUpperCase() + words.slice(1);
  return element(
    "p", "finding", mark ? linkButton(title, () => showStep(mark)) : title, ": expected ",
    element("code", "good", expected || "nothing"), ", found ", element("code", "bad", found),
  );
}

function votesOf({ heads, votes }) {
  return votes.map((vote, n) => `${heads[n] ?? "vote"} ${quoted(vote)}`).join(", ");
}

// A row leads to its token, and a token to its row.
function interventions(triggers, text) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const table = element("table", "", row("th", ["entropy", "heads and votes", "before", "after"]));
  const changed = triggers.filter((trigger) => trigger.changed).length;
  const summary = `Interventions: ${triggers.length}, of which ${changed} changed the token`;
  const scroller = element("div", "scroll", table);
  const details = element("details", "", element("summary", "", summary), scroller);
  const tokens = Map.groupBy(text?.querySelectorAll(".trigger") ?? [], (token) => +token.dataset.number);
  triggers.forEach((trigger, number) => {
    const parts = tokens.get(number) ?? []; // None, if it lies past the end of the scored text.
    const entropy = trigger.entropy.toFixed(2);
    const after = element("span", trigger.changed ? "trigger changed" : "", quoted(trigger.after));
    const line = row("td", [entropy, votesOf(trigger), quoted(trigger.before), after]);
    table.append(line);
    if (!parts.length) return;
    const choose = () => {
      for (const old of details.closest(".response").querySelectorAll(".chosen")) {
        old.classList.remove("chosen");
      }
      for (const node of [line, ...parts]) node.classList.add("chosen");
    };
    line.tabIndex = 0;
    line.onkeydown = (event) => void (event.key === "Enter" && line.click());
    line.onclick = () => {
      choose();
      showStep(parts[0]);
      parts[0].scrollIntoView({ block: "nearest" });
    };
    for (const token of parts) {
      token.title = `entropy ${entropy}; was ${quoted(trigger.before)}\n${votesOf(trigger)}`;
      token.onclick = () => {
        choose();
        details.open = true;
        scroller.scrollTop = line.offsetTop - scroller.clientHeight / 2;
        line.scrollIntoView({ block: "nearest" });
      };
    }
  });
  return details;
}
