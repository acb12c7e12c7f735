const SVG_TAGS = ["svg", "polygon", "polyline", "rect", "title"];
const unfolded = new Set();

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

// The page has one listener for clicks, which finds the action by its name.
export function button(label, action, subject = "") {
  return element("button", { type: "button", "data-action": action, "data-subject": subject }, label);
}

// Each cell has its column's name, which a narrow screen shows in place of the head.
export function table(columns, rows) {
  const cell = (value, index) => element("td", { "data-column": columns[index] }, value);
  return element(
    "table",
    "",
    element("thead", "", element("tr", "", columns.map((name) => element("th", "", name)))),
    element("tbody", "", rows.map((cells) => element("tr", "", cells.map(cell)))),
  );
}

// A long list shows its first few items until its reader asks for all.
export function folded(name, items, few, draw) {
  const isOpen = unfolded.has(name);
  const toggle = button(isOpen ? "Show fewer" : `Show all ${items.length}`, "fold", name);
  return [draw(isOpen ? items : items.slice(0, few)), items.length > few && toggle];
}

export function toggleFold(name) {
  if (!unfolded.delete(name)) unfolded.add(name);
}

export function panel(name, columns, rows, few, whenEmpty) {
  const content = folded(name, rows, few, (shown) => table(columns, shown));
  return element("div", "panel", rows.length ? content : element("p", "dim", whenEmpty));
}

// Changes only what differs, so that a click or the focus is never lost to a redraw. A part of the
// page in which text is selected waits until it no longer is.
export function render(selector, ...children) {
  const node = document.querySelector(selector);
  const selection = getSelection();
  if (selection.isCollapsed || !selection.containsNode(node, true)) {
    updateChildren(node, element("div", "", ...children));
  }
}

function updateChildren(node, wanted) {
  const children = [...wanted.childNodes];
  while (node.childNodes.length > children.length) node.lastChild.remove();
  children.forEach((child, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) update(old, child);
  });
}

function update(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) return void (node.data = wanted.data);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
  updateChildren(node, wanted);
}
