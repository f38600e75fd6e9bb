// What the views ask of the public API. A request is {id, path, body}; equal ones have one id.
// It may also have a `subject`: what an error should call the text that it sends.

export const MAX_BIAS_SCALE = 3;
const NUM_ALTERNATIVES = 5;

/** What the server uses if a request has no `max_new_tokens`. */
export const defaultMaxNewTokens = (info) => Math.min(64, info.limits.max_length);

const get = (path) => ({ id: path, path });
const post = (path, body) => ({ id: path + JSON.stringify(body), path, body });

export const INFO = get("info");
export const biasRequest = (parameters) => get(`bias?${new URLSearchParams(parameters)}`);
export const encodeRequest = (body) => post("encode", body);
export const decodeRequest = (body) => post("decode", body);

/** A request to /encode that is pooled, so that its response leaves out the large encoding. */
export const pooledRequest = (body) => encodeRequest({ ...body, pooling: "mean" });

export const predictionRequest = (body) =>
  decodeRequest({ ...body, top_logprobs: NUM_ALTERNATIVES });

/** The fields that say what the encoder reads, and how. `name` is the state's name for the text. */
export function encoderInput(params, info, name = "text") {
  const input = { text: params.text(name) };
  if (params.flag("truncate")) input.truncate = true;
  // A sentence model's own limit is often lower than what it can read.
  if (info.default_max_length < info.limits.max_length) input.max_length = info.limits.max_length;
  const biasScale = params.number("bias_scale", 0, MAX_BIAS_SCALE);
  if (biasScale === 1) return input;
  if (info.relative_bias) input.bias_scale = biasScale;
  else params.warn("bias_scale", "This model has no position bias to scale.");
  return input;
}

/** The encoder's input, with what the decoder is to score or predict. */
export function decoderInput(params, info) {
  const input = encoderInput(params, info);
  if (params.text("target")) {
    input.target = params.text("target");
  } else if (params.text("max_new_tokens")) {
    const fallback = defaultMaxNewTokens(info);
    input.max_new_tokens = params.wholeNumber(
      "max_new_tokens",
      1,
      info.limits.max_length,
      fallback,
    );
  }
  return input;
}

/** Whether a response, of whichever head, is about this input. */
export function isAbout(response, input) {
  const fields = ["text", "truncate", "bias_scale", "target", "max_new_tokens"];
  return fields.every((field) => response.requestBody[field] === input[field]);
}

/** The first step at which two responses of /decode have different tokens, or -1. */
export function firstDifferingStep(response, other) {
  return response.target_ids.findIndex((id, step) => id !== other.target_ids[step]);
}
