// The explorer's script. Rows belong to numbered items, and `links` has each item's origins and relatives, whose
// numbers are lower than its own. Text only ever goes from one text node into others, so none can become markup.
"use strict";

const PALE = 1, LIT = 2;
const links = JSON.parse(document.getElementById("links").textContent);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const statusLine = document.getElementById("status"), invitation = statusLine.textContent;
const foldBox = document.getElementById("fold");
const panes = all(".pane"), lists = all(".rows"), cards = document.querySelector(".cards");
const rowsOf = new Map(lists.map(list => [list, [...list.children]]));
const itemOf = row => Number(row.dataset.item ?? -1);
const decisions = new Set(rowsOf.get(cards).map(itemOf));
const indentOf = row => row.textContent.search(/\S|$/);
const shownList = pane => pane.querySelector(":scope > div:not([hidden]) > .rows");
const isLit = row => row.matches(".lit, .pale, .selected");
const cursors = new Map();
let selected = null;

// ---- What is related to what

/** How brightly each item is lit: the seeds, all that they came from, and all that they became. */
function brightness(seeds) {
  const up = new Uint8Array(links.length), down = new Uint8Array(links.length);
  for (const seed of seeds) up[seed] = down[seed] = LIT;
  for (let item = links.length - 1; item >= 0; item--) {
    if (!up[item]) continue;
    const [origins, relatives] = links[item];
    for (const each of origins) up[each] = Math.max(up[each], up[item]);
    for (const each of relatives) up[each] ||= PALE;
  }
  links.forEach(([origins, relatives], item) => {
    if (decisions.has(item)) return;
    for (const each of origins) down[item] = Math.max(down[item], down[each]);
    // If it came from one of several, and they are all lit, it does not matter which.
    const isCertain = !origins.length && relatives.length > 1 && relatives.every(each => down[each] === LIT);
    if (isCertain) down[item] = LIT;
    else if (relatives.some(each => down[each])) down[item] ||= PALE;
  });
  return up.map((level, item) => Math.max(level, down[item]));
}

/** The row, with its block if it opens one. */
function blockOf(row) {
  const rows = [row];
  if (row.parentNode.matches(".ir") && row.textContent.trimEnd().endsWith(":")) {
    for (let next = row.nextElementSibling; next; next = next.nextElementSibling) {
      if (next.textContent.trim() && indentOf(next) <= indentOf(row)) break;
      rows.push(next);
    }
  }
  return rows;
}

/** The rows that open the blocks around those that are lit. */
function rowsAround(list, levels) {
  const around = new Set(), open = [];
  for (const row of list.matches(".ir") ? rowsOf.get(list) : []) {
    if (!row.textContent.trim()) continue;
    while (open.length && indentOf(open.at(-1)) >= indentOf(row)) open.pop();
    if (levels[itemOf(row)]) open.forEach(each => around.add(each));
    open.push(row);
  }
  return around;
}

// ---- Selecting

function select(row) {
  selected = row;
  const own = row ? itemOf(row) : -1;
  const seeds = !row ? [] : decisions.has(own) ? links[own][0] : blockOf(row).map(itemOf).filter(item => item >= 0);
  const levels = brightness(seeds);
  const around = new Set(lists.flatMap(list => [...rowsAround(list, levels)]));
  const holders = new Set([...around].map(itemOf));
  for (const item of decisions) {
    const [subjects, kernels] = links[item];
    const isNear = [...subjects, ...kernels].some(each => levels[each] || holders.has(each));
    levels[item] = subjects.some(each => levels[each] === LIT) ? LIT : isNear && !decisions.has(own) ? PALE : 0;
  }
  for (const list of lists) paint(list, levels, around);
  panes.forEach(countLit);
  fold();
  describe();
}

function paint(list, levels, around) {
  let wasShown = true, hasLit = false;
  for (const row of rowsOf.get(list)) {
    const level = row === selected ? 0 : levels[itemOf(row)];
    const isShown = Boolean(level) || row === selected || around.has(row);
    row.classList.toggle("selected", row === selected);
    row.classList.toggle("lit", level === LIT);
    row.classList.toggle("pale", level === PALE);
    row.classList.toggle("around", around.has(row));
    row.classList.toggle("after-gap", isShown && !wasShown && hasLit);
    if (row === selected) row.setAttribute("aria-selected", "true");
    else row.removeAttribute("aria-selected");
    wasShown = isShown;
    hasLit ||= isShown;
  }
  if (!list.contains(selected)) setCursor(list, list.querySelector(".lit") ?? list.querySelector(".pale"));
  tabOf(list)?.classList.toggle("has-lit", hasLit);
}

/** The list that was selected in stays whole and still, so that the next line can be chosen. */
function fold() {
  for (const list of lists) {
    list.classList.toggle("folded", foldBox.checked && selected !== null && !list.contains(selected));
  }
  for (const list of panes.map(shownList)) if (!list.contains(selected)) reveal(list);
}

function describe() {
  if (!selected) return void (statusLine.textContent = invitation);
  const tab = tabOf(selected.parentNode), isPass = selected.closest("#graph, #schedule");
  const place = tab ? `Line ${selected.dataset.line} ${isPass ? "after" : "of"} ${tab.textContent}` : "This decision";
  const counts = panes.filter(pane => !pane.contains(selected)).flatMap(pane => {
    const count = all(".lit, .pale", shownList(pane)).length;
    return count ? [`${count} in ${pane.querySelector("h2").textContent}`] : [];
  });
  const isAlone = !document.querySelector(".rows > .lit, .rows > .pale");
  statusLine.textContent = isAlone ? `${place} is linked to no other line.`
    : `${place} lights up ${counts.join(", ") || "lines in other tabs"}.`;
}

function countLit(pane) {
  const count = all(".lit, .pale", shownList(pane)).length, button = pane.querySelector(".next");
  button.hidden = !count;
  button.textContent = `${count} lit ↓`;
}

// ---- Moving about

function setCursor(list, row) {
  cursors.get(list)?.classList.remove("cursor");
  cursors.set(list, row);
  if (!row) return list.removeAttribute("aria-activedescendant");
  row.classList.add("cursor");
  list.setAttribute("aria-activedescendant", row.id ||= `row-${lists.indexOf(list)}-${rowsOf.get(list).indexOf(row)}`);
}

/** Scrolls to the start of the run with most light near it: the first lit row may be a lone declaration. */
function reveal(list) {
  const bright = all(".lit", list), rows = bright.length ? bright : all(".pale", list);
  const room = list.clientHeight - 20, bottom = row => row.offsetTop + row.offsetHeight;
  let best = null;
  for (let first = 0, last = 0; last < rows.length; last++) {
    while (first < last && bottom(rows[last]) - rows[first].offsetTop > room) first++;
    if (!best || last - first > best[1] - best[0]) best = [first, last];
  }
  if (!best) return;
  while (best[0] && rows[best[0] - 1] === rows[best[0]].previousElementSibling) best[0]--;
  const top = rows[best[0]].offsetTop, end = bottom(rows[best[1]]);
  if (top < list.scrollTop || end > list.scrollTop + list.clientHeight) {
    list.scrollTop = Math.min(top, (top + end - list.clientHeight) / 2);
  }
  setCursor(list, rows[best[0]]);
}

function keepInView(list, row) {
  const margin = Math.min(34, list.clientHeight / 4);
  const least = row.offsetTop + row.offsetHeight + margin - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, least), row.offsetTop - margin);
}

/** The row stays where it is on the screen, though its list may unfold around it. */
function choose(list, row) {
  if (!row) return;
  const height = row.offsetTop - list.scrollTop;
  setCursor(list, row);
  select(row);
  list.scrollTop = row.offsetTop - height;
}

function step(list, by) {
  const rows = rowsOf.get(list).filter(row => row.offsetParent && row.textContent.trim());
  const place = rows.indexOf(cursors.get(list));
  const next = place < 0 && Number.isFinite(by) ? 0 : Math.max(0, Math.min(rows.length - 1, place + by));
  if (!rows.length) return;
  choose(list, rows[next]);
  keepInView(list, rows[next]);
}

/** Goes to the start of the next run of lit rows, round and round, and leaves the selection as it is. */
function nextLit(list, by) {
  const rows = rowsOf.get(list), here = rows.indexOf(cursors.get(list));
  const starts = rows.flatMap((row, place) => (isLit(row) && !(place && isLit(rows[place - 1])) ? [place] : []));
  if (!starts.length) return;
  const place = by > 0 ? starts.find(each => each > here) ?? starts[0]
    : starts.findLast(each => each < here) ?? starts.at(-1);
  setCursor(list, rows[place]);
  list.scrollTop = rows[place].offsetTop - list.clientHeight / 3;
}

function tabOf(list) {
  return document.getElementById(list.parentNode.getAttribute("aria-labelledby"));
}

function showTab(tab) {
  const pane = tab.closest(".pane");
  for (const each of all("[role=tab]", pane)) {
    each.setAttribute("aria-selected", each === tab);
    document.getElementById(each.getAttribute("aria-controls")).hidden = each !== tab;
  }
  const list = shownList(pane);
  dress(list);
  list.focus({ preventScroll: true });
  if (list.contains(selected)) keepInView(list, selected);
  else reveal(list);
  countLit(pane);
  describe();
}

function nextTab(pane, by) {
  const tabs = all("[role=tab]", pane), tab = tabs[tabs.indexOf(tabOf(shownList(pane))) + by];
  if (tab) showTab(tab);
}

function widen(pane) {
  const isWide = pane.classList.toggle("wide");
  pane.querySelector(".widen").setAttribute("aria-pressed", isWide);
  for (const other of panes) other.inert = isWide && other !== pane;
  if (shownList(pane).contains(selected)) keepInView(shownList(pane), selected);
  else reveal(shownList(pane));
}

// ---- Colours of the syntax

const KEYWORDS = "hrir|program|axis|mesh|input|output|def|return|from|import|for|while|if|else|nest|kernel|spatial|"
  + "local|let|next|carry|view|release|resident|collective|grid|parallel|sequential|metapipe|buffer|state|copy|"
  + "matrix|vector|link|store|scatter|send|overwrite|accumulate|combiner|sample";
const TOKENS = new RegExp([
  "(?<comment>#.*)",
  `(?<keyword>(?<=^\\s*|: )(?:${KEYWORDS})(?= [^=]|:$))`,
  "(?<quiet>(?<=[\\p{L}\\d_`])\\[[\\w, ']*\\]|@\\w+)",
  "(?<number>(?<![\\p{L}\\d_])(?:\\d[\\d_.]*(?:e[-+]?\\d+)?|inf\\b))",
  "(?<word>`[^`]*`|[\\p{L}\\p{M}\\d_]+)",
].join("|"), "gu");

/** Numbers and colours a list when it is first shown. A word is set apart, or one in Hebrew would turn its line. */
function dress(list) {
  if (list.dataset.dressed) return;
  list.dataset.dressed = "yes";
  list.style.setProperty("--digits", Math.max(2, String(list.children.length).length));
  rowsOf.get(list).forEach((row, place) => {
    row.setAttribute("role", "option");
    if (list === cards) return;
    const text = row.textContent, pieces = [];
    let done = 0;
    for (const found of text.length > 2000 ? [] : text.matchAll(TOKENS)) {
      const kind = Object.keys(found.groups).find(each => found.groups[each]);
      if (kind === "word" && /^[ -~]*$/.test(found[0])) continue;
      const token = Object.assign(document.createElement("span"), { className: kind, textContent: found[0] });
      pieces.push(text.slice(done, found.index), token);
      done = found.index + found[0].length;
    }
    row.replaceChildren(...pieces, text.slice(done));
    row.dataset.line = place + 1;
    row.style.setProperty("--indent", Math.min(indentOf(row), 16));
  });
}

// ---- Mouse and keyboard

const KEYS = {
  ArrowDown: list => step(list, 1),
  ArrowUp: list => step(list, -1),
  PageDown: list => step(list, 15),
  PageUp: list => step(list, -15),
  Home: list => step(list, -Infinity),
  End: list => step(list, Infinity),
  ArrowRight: (list, pane) => nextTab(pane, 1),
  ArrowLeft: (list, pane) => nextTab(pane, -1),
  Enter: list => choose(list, cursors.get(list)),
  n: list => nextLit(list, 1),
  p: list => nextLit(list, -1),
  f: () => foldBox.click(),
  w: (list, pane) => widen(pane),
  Escape: (list, pane) => (pane.matches(".wide") ? widen(pane) : select(null)),
};

document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, event.key)) return;
  const pane = event.target.closest(".pane") ?? selected?.closest(".pane") ?? panes[0];
  event.preventDefault();
  shownList(pane).focus({ preventScroll: true });
  KEYS[event.key](shownList(pane), pane);
});

for (const pane of panes) {
  dress(shownList(pane));
  for (const button of all("button", pane)) button.tabIndex = -1; // each has a key, so Tab goes from pane to pane
  pane.addEventListener("click", ({ target }) => {
    const row = target.closest(".rows > div"), tab = target.closest("[role=tab]");
    if (tab) return showTab(tab);
    if (row && !getSelection().isCollapsed) return; // the reader is copying text
    if (row === selected && row) select(null);
    else if (row) choose(row.parentNode, row);
    else if (target.closest(".next")) nextLit(shownList(pane), 1);
    else if (target.closest(".widen")) widen(pane);
    shownList(pane).focus({ preventScroll: true });
  });
}
foldBox.addEventListener("change", fold);

const used = new Set(links.flat(2));
for (const row of all("#source .rows > div")) row.classList.toggle("idle", !used.has(itemOf(row)));
for (const list of all("#source .rows").slice(0, 1)) {
  const first = all(":scope > div:not(.idle)", list).find(row => !/^\s*axis\s/.test(row.textContent));
  if (first && first.offsetTop > list.clientHeight / 2) list.scrollTop = first.offsetTop - 20;
}
