const SVG_TAGS = ["svg", "g", "polygon", "polyline", "rect", "title"];
const opened = new Set();

// Strings become text nodes, so nothing that a backend or a client names can become markup.
// `attributes` may be just the class. Children that are false or null are left out.
export function element(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const pairs = Object.entries(typeof attributes === "string" ? { class: attributes } : attributes);
  for (const [name, value] of pairs) if (value !== "") node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

// Among its siblings, a node with a key stays the same node from one redraw to the next.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// The page has one listener for clicks, which finds the action by its name.
export function button(label, action, subject = "", name = `${label} ${subject}`.trim()) {
  const attributes = { type: "button", "aria-label": name, "data-action": action, "data-subject": subject };
  return element("button", attributes, label);
}

export const isOpen = (name) => opened.has(name);
export const closeAll = () => opened.clear();

export function toggle(name) {
  if (!opened.delete(name)) opened.add(name);
}

export function disclosure(name, content, action = "toggle") {
  const state = { "aria-expanded": isOpen(name), "data-action": action, "data-subject": name };
  return element("button", { type: "button", class: "disclosure", ...state }, content);
}

// Each cell has its column's name, which a narrow screen shows in place of the head.
export function table(columns, rows, className = "") {
  const cell = (value, index) => element("td", { "data-column": columns[index] }, value);
  const row = ({ key, cells }) => keyed(key, element("tr", "", cells.map(cell)));
  const head = columns.map((name) => element(name ? "th" : "td", "", name));
  return element("table", "", element("thead", "", element("tr", "", head)), element("tbody", className, rows.map(row)));
}

// A long list shows its first few items until its reader asks for all.
export function folded(name, items, few, draw) {
  const label = isOpen(name) ? "Show fewer" : `Show all ${items.length}`;
  return [draw(isOpen(name) ? items : items.slice(0, few)), items.length > few && button(label, "toggle", name)];
}

export function panel(name, columns, rows, few, whenEmpty, className) {
  const content = folded(name, rows, few, (shown) => table(columns, shown, className));
  return element("div", "panel", rows.length ? content : element("p", "dim", whenEmpty));
}
