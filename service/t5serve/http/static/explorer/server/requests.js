// What the views ask of the public API. A request is {id, path, body}; equal ones have one id.
// It may also have a `subject`: what an error should call the text that it sends.

export const MAX_BIAS_SCALE = 3;
const NUM_ALTERNATIVES = 5;

/** The server's default. */
export const defaultMaxNewTokens = (info) => Math.min(64, info.limits.max_length);

const get = (path) => ({ id: path, path });
const post = (path, body) => ({ id: path + JSON.stringify(body), path, body });

export const INFO = get("info");
export const biasRequest = (parameters) => get(`bias?${new URLSearchParams(parameters)}`);
export const encodeRequest = (body) => post("encode", body);
export const decodeRequest = (body) => post("decode", body);

/** Pooling spares the reply an encoding that no map needs. */
export const pooledRequest = (body) => encodeRequest({ ...body, pooling: "mean" });

export const predictionRequest = (body) =>
  decodeRequest({ ...body, top_logprobs: NUM_ALTERNATIVES });

/** The fields that say what the encoder reads, and how. `name` is the state's name for the text. */
export function encoderInput(choice, info, name = "text") {
  const input = { text: choice.text(name) };
  if (choice.flag("truncate")) input.truncate = true;
  // A sentence model's own limit is often lower than what it can read.
  if (info.default_max_length < info.limits.max_length) input.max_length = info.limits.max_length;
  const biasScale = choice.number("bias_scale", 0, MAX_BIAS_SCALE);
  if (biasScale === 1) return input;
  if (info.relative_bias) input.bias_scale = biasScale;
  else choice.objectTo("bias_scale", "This model has no position bias to scale.");
  return input;
}

/** The same, with what the decoder is to score or predict. */
export function decoderInput(choice, info) {
  const input = encoderInput(choice, info);
  if (choice.text("target")) {
    input.target = choice.text("target");
  } else if (choice.text("max_new_tokens")) {
    const fallback = defaultMaxNewTokens(info);
    input.max_new_tokens = choice.wholeNumber(
      "max_new_tokens",
      1,
      info.limits.max_length,
      fallback,
    );
  }
  return input;
}

/** Whether a reply, of whichever head, is about this input. */
export function isAbout(reply, input) {
  const fields = ["text", "truncate", "bias_scale", "target", "max_new_tokens"];
  return fields.every((field) => reply.asked[field] === input[field]);
}

/** The first step at which two replies of /decode have different tokens, or -1. */
export function partingStep(reply, other) {
  return reply.target_ids.findIndex((id, step) => id !== other.target_ids[step]);
}
