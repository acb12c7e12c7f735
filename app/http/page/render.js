// Redraws in place, so that the focus, a selection and whatever is under the pointer all stay.
import { element } from "./dom.js";

let lastInput = "pointer";
addEventListener("keydown", () => (lastInput = "keyboard"), true);
addEventListener("pointermove", () => (lastInput = "pointer"), true);

export function render(selector, ...children) {
  const node = document.querySelector(selector);
  const hadFocus = node.contains(document.activeElement);
  updateChildren(node, element("div", "", ...children));
  if (hadFocus && !node.contains(document.activeElement)) node.focus({ preventScroll: true });
}

// Scrolls by as much as `redraw` moved what is in use. Where the page ends, padding makes up the rest.
export function keepingStill(redraw) {
  const content = document.querySelector("#content");
  const hovered = [...content.querySelectorAll(":hover")].reverse();
  const focused = content.contains(document.activeElement) ? [document.activeElement] : [];
  const inUse = lastInput === "keyboard" ? focused : hovered;
  const tops = inUse.map((node) => node.getBoundingClientRect().top);
  content.style.padding = "";
  redraw();
  const index = inUse.findIndex((node) => node.isConnected && node.checkVisibility());
  if (index < 0 || tops[index] > innerHeight || inUse[index].getBoundingClientRect().bottom < -innerHeight) return;
  const shift = () => inUse[index].getBoundingClientRect().top - tops[index];
  if (Math.abs(shift()) < 1) return;
  const room = document.documentElement.scrollHeight - innerHeight - scrollY;
  if (shift() > room) content.style.paddingBottom = `${innerHeight + shift()}px`;
  scrollBy(0, shift());
  if (shift() <= -1) content.style.paddingTop = `${-shift()}px`;
}

function updateChildren(node, wanted) {
  const keyOf = (child) => `${child.nodeName} ${child.dataset?.key ?? ""}`;
  const spare = Map.groupBy(node.childNodes, keyOf);
  const children = [...wanted.childNodes].map((child) => {
    const old = spare.get(keyOf(child))?.shift();
    if (old && !old.isEqualNode(child)) update(old, child);
    return old ?? child;
  });
  for (const old of [...spare.values()].flat()) {
    // A row of a rolling list is not pushed out while someone is reading it.
    if (node.classList.contains("rolling") && isInUse(old)) children.push(old);
    else old.remove();
  }
  // Moving a node drops its focus and selection, so the others move around it.
  const fixed = children.findIndex((child) => child.parentNode === node && isInUse(child));
  for (let i = fixed - 1; i >= 0; i--) {
    if (children[i + 1].previousSibling !== children[i]) children[i + 1].before(children[i]);
  }
  for (let i = fixed + 1; i < children.length; i++) {
    const next = i ? children[i - 1].nextSibling : node.firstChild;
    if (next !== children[i]) node.insertBefore(children[i], next);
  }
}

function isInUse(node) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(node, true);
  return isSelected || node.contains(document.activeElement) || Boolean(node.matches?.(":hover"));
}

function update(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) return void (node.data = wanted.data);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, wanted);
}
