// Strings become text nodes, so nothing that a backend or a client names can become markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function fillTable(table, columns, rows, whenEmpty) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  if (!rows.length) return table.replaceChildren(row("td", [element("span", "dim", whenEmpty)]));
  table.replaceChildren(
    element("thead", "", row("th", columns)),
    element("tbody", "", ...rows.map((cells) => row("td", cells))),
  );
}
