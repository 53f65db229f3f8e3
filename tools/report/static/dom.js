// DOM, number formatting and URL helpers. Text is inserted only as text nodes, so it is never parsed as HTML.

const findElement = (selector) => document.querySelector(selector);

// A function in `attributes` becomes an event listener. `children` may be nested, and falsy ones are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child) element.append(child);
  }
  return element;
}

const createHtml = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const createNote = (text) => createHtml("small", { class: "muted" }, text);
const createEmptyCell = () => createHtml("td", { class: "none" }, "no case");

const createSection = (title, caption, ...content) =>
  createHtml("figure", {}, createHtml("h3", {}, title), content, caption && createHtml("figcaption", {}, caption));

// The first item of each row is its header. Every other item is a <td>, or the content of one.
function createTable(headings, rows) {
  const createCell = (content) => (content?.tagName === "TD" ? content : createHtml("td", {}, content));
  const createRow = ([header, ...cells]) => createHtml("tr", {}, createHtml("th", { scope: "row" }, header), cells.map(createCell));
  const head = createHtml("thead", {}, createHtml("tr", {}, headings.map((text) => createHtml("th", { scope: "col" }, text))));
  const body = createHtml("tbody", {}, rows.map(createRow));
  return createHtml("div", { class: "scroll" }, createHtml("table", {}, head, body));
}

const findMax = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const findMin = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const sumValues = (values) => values.reduce((a, b) => a + b, 0);
const listUnique = (values) => [...new Set(values)];

function formatNumber(value) {
  if (value !== 0 && (value < 1e-3 || value >= 1e7)) return value.toExponential(1).replace(".0e", "e");
  return value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

function formatDuration(ms) {
  if (ms == null) return "";
  if (ms >= 1000) return `${formatNumber(ms / 1000)} s`;
  return ms >= 1 ? `${formatNumber(ms)} ms` : `${formatNumber(ms * 1000)} µs`;
}

// The URL fragment holds the whole state of the page, so that every view has a link.
const parseFragment = (fragment) => Object.fromEntries(new URLSearchParams(fragment.slice(1)));
const readUrlState = () => parseFragment(location.hash);

// Returns the fragment of the current state with `changes` applied. An empty value removes its key.
function buildStateUrl(changes) {
  const entries = Object.entries({ ...readUrlState(), ...changes }).filter(([, value]) => value);
  return `#${entries.length ? new URLSearchParams(entries) : "view=matrix"}`;
}

const buildCaseUrl = (result) => `#${new URLSearchParams({ case: result.id, on: result.backend })}`;
const formatShortId = (result) => result.id.split("/").slice(3).filter(Boolean).join("/") || result.id;
const formatVerdict = (data, result) =>
  `${data.statusIcons[result.category]} ${result.category === "known" ? "expected " : ""}${result.verdict}`;
const createVerdictLink = (data, result, note) =>
  createHtml("a", { class: `cell ${result.category}`, href: buildCaseUrl(result) },
    formatVerdict(data, result), " ", createHtml("small", {}, note));
