// The API reference: openapi.json as a page.

import { sendOrThrow } from "../common/api.js";
import { element } from "../common/dom.js";
import { fieldTable, prose, schemaReader } from "./schema.js";
import { tryIt } from "./try-it.js";

const JSON_TYPE = "application/json";
const byId = (id) => document.getElementById(id);
const signature = ({ method, path }) => [element("span", { class: "method" }, method), " ", path];

function replies({ responses }, reader) {
  return Object.entries(responses).map(([status, { description, content }]) => {
    const summary = [element("strong", {}, status), " ", ...prose(description)];
    const fields = reader.fieldsOf(content?.[JSON_TYPE]?.schema ?? {}).map((field) => ({ ...field, required: false }));
    if (fields.length === 0) return element("p", {}, summary);
    return element(
      "details",
      { open: status === "200" },
      element("summary", {}, summary),
      fieldTable(`Fields of a ${status} reply`, fields),
    );
  });
}

function section(route, reader) {
  const { id, method, path, description, parameters = [], requestBody } = route;
  const body = requestBody?.content[JSON_TYPE];
  const query = parameters.filter((parameter) => parameter.in === "query");
  const queryFields = query.map((parameter) => {
    return { ...parameter, type: reader.typeOf(parameter.schema), fallback: parameter.schema.default };
  });
  const part = (title, fields) => [element("h3", {}, title), fieldTable(`${title} of ${path}`, fields)];
  return element(
    "section",
    { id, class: "card", "aria-label": `${method} ${path}` },
    element("h2", {}, signature(route)),
    element("p", {}, prose(description)),
    query.length > 0 && part("Query", queryFields),
    body && part("Body", reader.fieldsOf(body.schema)),
    body && element("p", { class: "hint" }, `Content types: ${Object.keys(requestBody.content).join(", ")}`),
    element("h3", {}, "Replies"),
    element("div", { class: "replies" }, replies(route, reader)),
    tryIt(method, path, query, body && reader.examplesOf(body)),
  );
}

try {
  const api = await (await sendOrThrow({ method: "GET", path: "openapi.json" })).json();
  const routes = Object.entries(api.paths).flatMap(([path, operations]) =>
    Object.entries(operations).map(([method, operation]) => {
      return { ...operation, path, method: method.toUpperCase(), id: method + path.replaceAll("/", "-") };
    }),
  );
  byId("summary").textContent = `${api.info.summary} Version ${api.info.version}.`;
  byId("contents").append(...routes.map((route) => element("a", { href: `#${route.id}` }, signature(route))));
  byId("routes").append(...routes.map((route) => section(route, schemaReader(api))));
  // The section that a link names did not exist when the browser looked for it.
  if (location.hash) byId(location.hash.slice(1))?.scrollIntoView();
} catch (error) {
  byId("routes").append(element("p", { class: "error", role: "alert" }, error.message));
}
document.querySelector("main").ariaBusy = false;
