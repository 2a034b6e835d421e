"use strict";
// A response's text, line by line, and the bringing of two such panes to the same step.
// Text from a model or a user enters the page only as text nodes, through `element`.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) if (child) made.append(child);
  return made;
}

function pane({ pieces, triggers }) {
  const text = element("pre", "text");
  for (const [piece, wrong, number] of pieces) {
    for (const part of piece.split(/(?<=\n)/)) {
      if (!text.lastChild || text.lastChild.textContent.endsWith("\n")) {
        text.append(element("span", "line"));
      }
      let node = part;
      if (number >= 0) {
        node = element("span", triggers[number].changed ? "trigger changed" : "trigger", part);
        node.dataset.number = number;
      }
      text.lastChild.append(wrong ? element("mark", "", node) : node);
    }
  }
  return text;
}

const writtenLines = (text) => [...text.children].filter((line) => line.textContent.trim());
const letters = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trimStart();

function sharedStart(first, second) {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  return length;
}

// The other pane's line for the step that `node` is in. Up to an error, two chains say the same, so
// it is the line that begins most alike. Of equals, it is the one in the nearest place.
function sameStep(node, other) {
  const line = node.closest(".line");
  const range = new Range();
  range.selectNodeContents(line);
  if (node !== line) range.setEndBefore(node);
  const label = letters(line.textContent).match(/^(step )?\d+ /)?.[0] ?? "";
  const before = letters(range.toString());
  const start = before.length < label.length ? label : before;
  const place = writtenLines(line.parentNode).indexOf(line);
  const [best] = writtenLines(other)
    .map((candidate, n) => [sharedStart(start, letters(candidate.textContent)), Math.abs(n - place), candidate])
    .filter(([shared]) => shared >= (label.length || start.length / 2))
    .sort((a, b) => b[0] - a[0] || a[1] - b[1]);
  return best?.[2];
}

// Scrolls every pane of a card to the step of `node`. A text that lacks that step, since it is in
// other words or stops early, shows its own first error or else its end.
function showStep(node) {
  const line = node.closest(".line");
  const within = node.offsetTop - line.offsetTop; // A step can wrap, or be a whole paragraph.
  for (const text of node.closest("article").querySelectorAll("pre.text")) {
    text.querySelector(".step")?.classList.remove("step");
    const step = text.contains(node) ? line : sameStep(node, text);
    step?.classList.add("step");
    const shown = step ?? text.querySelector("mark") ?? text.lastChild;
    text.scrollTop = shown.offsetTop + Math.min(within, shown.offsetHeight) - text.clientHeight / 2;
  }
}

// The earliest first error, or else the first changed token, or else where the texts part.
function placeThatMatters(article) {
  const panes = [...article.querySelectorAll("pre.text")];
  const marks = panes.map((text) => text.querySelector("mark")).filter(Boolean);
  const hop = (mark) => Number(mark.closest("pre").dataset.hop ?? Infinity);
  marks.sort((a, b) => hop(a) - hop(b) || a.offsetTop - b.offsetTop);
  const [left, right] = panes.map(writtenLines);
  const differs = (others) => (line, n) => line.textContent.trim() !== others[n]?.textContent.trim();
  const parting = right && (left.find(differs(right)) ?? right.find(differs(left)));
  return marks[0] ?? article.querySelector("pre.text .changed") ?? parting;
}

// Where `pattern` matches in a line. Marks cut a line into several nodes.
function rangesIn(line, pattern) {
  const walker = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  const point = (offset) => {
    for (const node of nodes) {
      if (offset <= node.length) return [node, offset];
      offset -= node.length;
    }
  };
  return [...line.textContent.matchAll(pattern)].map((match) => {
    const range = new Range();
    range.setStart(...point(match.index));
    range.setEnd(...point(match.index + match[0].length));
    return range;
  });
}
