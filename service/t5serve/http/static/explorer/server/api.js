// Sends one request, {path, body}. Paths are relative, so the page works behind a path prefix.

const KEY_NAME = `t5serve key for ${new URL(".", location.href).pathname}`;

export const NO_RESPONSE = 0; // the status, if no whole response came

/** A failed request. `code` and `param` are those of the API's error object. */
export class ServerError extends Error {
  constructor(message, status = NO_RESPONSE, { code, param } = {}) {
    super(message);
    this.status = status;
    this.code = code;
    this.param = param;
  }
}

/**
 * Uses the session storage. If a browser's privacy settings forbid that, the key lasts only as long
 * as the page.
 */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_NAME));

let keyStatus = "accepted";

export const hasKey = () => Boolean(key);
export const urlOf = (request) => new URL(request.path, location.href).href;

/** What the last response said of the key: "needed", "wrong", or else "accepted". */
export const getKeyStatus = () => keyStatus;

export function setKey(newKey) {
  key = newKey;
  if (keyStatus === "wrong") keyStatus = "needed";
  withStorage((storage) => storage.setItem(KEY_NAME, key));
}

async function sendWith(bearer, request, signal) {
  const options = { headers: { Accept: "application/x-safetensors" }, signal };
  if (bearer) options.headers.Authorization = `Bearer ${bearer}`;
  if (request.body) {
    options.method = "POST";
    options.headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(request.body);
  }
  try {
    return await fetch(urlOf(request), options);
  } catch {
    throw new ServerError("The server does not answer. Is it still running?");
  }
}

export async function send(request, signal) {
  const sentKey = key;
  const response = await sendWith(sentKey, request, signal);
  if (sentKey !== key) return response;
  if (response.status === 401) keyStatus = key ? "wrong" : "needed";
  else keyStatus = "accepted";
  return response;
}

/** Forgets the key if the server answers this request without it. */
export async function dropKeyIfUnneeded(request) {
  if (key && (await sendWith(null, request)).ok) setKey("");
}

export async function errorOf(response) {
  const body = await response.json().catch(() => null); // a proxy's error page is not JSON
  const message = body?.error?.message ?? `The request failed with status ${response.status}.`;
  return new ServerError(message, response.status, body?.error ?? {});
}
