// DOM helpers. They never parse HTML, so untrusted strings such as file names can only become text nodes.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

function createFromSelector(createElement, selector, children) {
  const [tagName, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const element = populateElement(createElement(tagName || "div"), attributes, children);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

/** Hyperscript: h("a.button", {href}, "text"). Children may be nested arrays; false and null are skipped. */
export const h = (selector, ...children) =>
  createFromSelector((tagName) => document.createElement(tagName), selector, children);
export const svg = (selector, ...children) =>
  createFromSelector((tagName) => document.createElementNS("http://www.w3.org/2000/svg", tagName), selector, children);

export function setChildren(element, ...children) {
  element.replaceChildren(
    ...children.flat(Infinity).filter((child) => child !== false && child != null && child !== ""),
  );
  return element;
}

export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

export const formatCount = new Intl.NumberFormat("en").format;
export const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const formatSentence = (text) => text[0].toUpperCase() + text.slice(1);
export const formatLabel = (name) => formatSentence(name.replaceAll("_", " "));
export const getFileName = (path) => path.split("/").pop();
export const formatSize = (mm) => (mm ? `${mm[0].toFixed(1)} × ${mm[1].toFixed(1)} mm` : "");
/** Returns [value, unit] as strings, in ms below one second and otherwise in s. */
export const splitDuration = (ms) =>
  Math.abs(ms) < 1000 ? [`${Math.round(ms)}`, "ms"] : [(ms / 1000).toFixed(1), "s"];
// Rounded down, so that one reject in ten thousand never reads as 100%.
export const formatPercent = (value) => (value == null ? "–" : (Math.floor(value * 10 + 1e-6) / 10).toFixed(1));

const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", year: "numeric" });
export function formatTime(time) {
  const date = new Date(time);
  return (
    (date.toDateString() === new Date().toDateString() ? "" : `${DATE_FORMAT.format(date)}, `) +
    TIME_FORMAT.format(date)
  );
}

export const renderCard = (title, ...children) => h("section.card", title && h("h2", title), children);
export const renderPlaceholder = (text) => h("p.empty", text);
export const renderField = (label, control) => h("label.field", h("span", label), control);
export const renderTag = (text, tone = "") => h(`span.tag.${tone}`, text);
export const renderMetric = (label, value, unit, ...children) =>
  h(".figure", h("h2", label), h("p.value", value, unit && h("small", unit)), children);
export const renderProperties = (pairs) =>
  h(
    "dl",
    pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

export const renderSelect = (name, options, selectedValue, attributes = {}) =>
  h(
    "select",
    { name, ...attributes },
    options.map(([value, text]) => h("option", { value, selected: `${value}` === `${selectedValue ?? ""}` }, text)),
  );

/** A heading that ends in # marks a numeric column. `getRowHash(index)` makes each row a link. */
export function renderTable(headings, rows, getRowHash) {
  const renderCell = (tagName, content, column) =>
    h(`${tagName}.${headings[column].endsWith("#") ? "number" : ""}`, content);
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        headings.map((text, column) => renderCell("th", text.replace("#", ""), column)),
      ),
    ),
    h(
      "tbody",
      rows.map((row, index) =>
        h(
          "tr",
          getRowHash ? { class: "link", onclick: () => (location.hash = getRowHash(index)) } : {},
          row.map((content, column) => renderCell("td", [content], column)),
        ),
      ),
    ),
  );
}
