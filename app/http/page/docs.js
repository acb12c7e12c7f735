import { element, table } from "./dom.js";

const { paths } = await (await fetch("openapi.json")).json();
const groups = new Map();
for (const [path, methods] of Object.entries(paths)) {
  for (const [method, { tags, description, parameters = [] }] of Object.entries(methods)) {
    const query = parameters.filter((each) => each.in === "query").map((each) => each.name);
    const route = `${method.toUpperCase()} ${path}`;
    const pieces = route.split(/(?=\/)/).flatMap((each) => [element("wbr", ""), each]); // it breaks only there
    const row = { key: route, cells: [element("code", "route", pieces), query.join(", "), description] };
    groups.set(tags[0], [...(groups.get(tags[0]) ?? []), row]);
  }
}
for (const [title, rows] of groups) {
  const routes = element("div", "panel", table(["Route", "Query", "Does"], rows));
  document.querySelector("main").append(element("h2", "", title), routes);
}
