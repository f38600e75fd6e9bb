// JSON Schema as tables of fields.

import { element, table } from "../common/dom.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };

/** Descriptions are Markdown, of which they use only `code`. */
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export function fieldTable(label, fields) {
  const rows = fields.map(({ name, type, description, fallback, required }) => {
    const note = required
      ? "required"
      : fallback !== undefined && fallback !== null && `default ${JSON.stringify(fallback)}`;
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, element("code", {}, name)),
      element("td", { class: "hint" }, type, note && element("div", {}, note)),
      element("td", {}, prose(description)),
    );
  });
  return table(label, ["Name", "Type", "Meaning"], rows);
}

/** Reads the schemas of one OpenAPI document. */
export function schemaReader(api) {
  function resolve(schema) {
    if (!schema.$ref) return schema;
    const { $ref: pointer, ...beside } = schema;
    return {
      ...pointer
        .split("/")
        .slice(1)
        .reduce((node, name) => node?.[name], api),
      ...beside,
    };
  }

  const alternatives = (schema) => (schema.anyOf ?? schema.oneOf)?.filter(({ type }) => type !== "null");

  function typeOf(reference) {
    const schema = resolve(reference);
    const options = alternatives(schema);
    if (options) return options.map(typeOf).join(" | ");
    const choices = schema.enum ?? ("const" in schema ? [schema.const] : null);
    if (choices) return choices.map((choice) => JSON.stringify(choice)).join(" | ");
    if (schema.prefixItems) return `[${schema.prefixItems.map(typeOf).join(", ")}]`;
    if (schema.type === "array") {
      const item = typeOf(schema.items ?? {});
      return / [|≥>≤<] /.test(item.replace(/\(.*\)/, "")) ? `(${item})[]` : `${item}[]`;
    }
    const bounds = Object.keys(BOUNDS).filter((name) => name in schema);
    return [schema.type ?? "any", ...bounds.map((name) => `${BOUNDS[name]} ${schema[name]}`)].join(" ");
  }

  /** Nested objects are flattened, as in results[].tokens. */
  function fieldsOf(reference, path = "") {
    const schema = resolve(reference);
    if (alternatives(schema)) return alternatives(schema).flatMap((option) => fieldsOf(option, path));
    if (schema.items) return fieldsOf(schema.items, `${path}[]`);
    return Object.entries(schema.properties ?? {}).flatMap(([property, field]) => {
      const name = path ? `${path}.${property}` : property;
      const required = schema.required?.includes(property);
      const own = { name, type: typeOf(field), description: field.description, fallback: field.default, required };
      return [own, ...fieldsOf(field, name)];
    });
  }

  function examplesOf({ schema, example }) {
    return resolve(schema).examples ?? [example ?? {}];
  }

  return { typeOf, fieldsOf, examplesOf };
}
