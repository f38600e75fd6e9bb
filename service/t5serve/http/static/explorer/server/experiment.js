// What a patching sweep starts from: two prompts, a metric, and each prompt's score with no patch.
//
// A metric is {name, request, score}, and a logit difference also has its two tokens' `labels`.
// `request(body)` runs the prompts of `body.input_ids`, and `score(result)` gives one number for
// each.

import { bidiIsolate, fixed, percent, pluralize } from "../format.js";
import { sourceLabels, tokenLabel } from "../labels.js";
import { dot, range, rowOf } from "../matrix.js";
import { useResponse } from "./cache.js";
import {
  decodeRequest,
  encodeRequest,
  firstDifferingStep,
  pooledRequest,
  predictionRequest,
} from "./requests.js";
import { matrixOf } from "./safetensors.js";

export const ROLES = ["clean", "corrupted"];

const MIN_DIFFERENCE = 1e-3; // a share of less would be mostly rounding
const SMALL_LOGIT_GAP = 0.5;
const UNLIKELY = 0.01; // an answer of less probability may be left over from other prompts
const SWAPPED =
  "The corrupted prompt favours the clean answer more than the clean prompt does. " +
  "Are the answers swapped?";

/**
 * The responses to the clean and the corrupted request, or undefined until both have come. `noun`
 * is "prompt" or "answer", so that an error can name the text box at fault.
 */
function useBoth(requests, noun = "prompt") {
  const responses = requests.map((request, index) => {
    const subject = `${ROLES[index]} ${noun}`;
    return useResponse({ ...request, subject, id: subject + request.id });
  });
  return responses.every(Boolean) ? responses : undefined;
}

/** The positions at which two prompts have different tokens, or only one has a token. */
export function differingPositions(clean, corrupted) {
  const length = Math.max(clean.input_ids.length, corrupted.input_ids.length);
  return range(length).filter((index) => clean.input_ids[index] !== corrupted.input_ids[index]);
}

/** The characters of a prompt that lie before and after the tokens that the model read. */
function truncatedText({ truncated, requestBody, offsets }) {
  if (!truncated) return "";
  const characters = [...requestBody.text];
  const spans = offsets.filter(([start, end]) => end > start).flat();
  const unread = [characters.slice(0, spans[0]), characters.slice(spans.at(-1))];
  return unread.flat().join("").trim();
}

const differInTruncatedText = (clean, corrupted) =>
  truncatedText(clean) !== truncatedText(corrupted);

/** The clean answer's logit less the corrupted one's, at the `step` where their tokens part. */
function logitDifference(answers, step) {
  const targetIds = answers[0].target_ids.slice(0, step + 1);
  const candidates = answers.map((answer) => answer.target_ids[step]);
  const labels = answers.map((answer) => bidiIsolate(tokenLabel(answer.target_tokens[step])));
  return {
    labels,
    name: `The logit of ${labels[0]} less that of ${labels[1]}, at step ${step} of the decoder`,
    request: (body) =>
      decodeRequest({ ...body, target_ids: body.input_ids.map(() => targetIds), candidates }),
    score(result) {
      const [clean, corrupted] = rowOf(matrixOf(result.candidate_logprobs), step);
      return clean - corrupted;
    },
  };
}

/** Why a logit difference may not mean what it seems to. `answer` is the clean one, as scored. */
function answerWarnings(metric, [clean, corrupted], answer, step) {
  const warnings = [];
  if (clean > 0 === corrupted > 0) {
    const favoured = metric.labels[clean > 0 ? 0 : 1];
    warnings.push(
      `Both prompts favour the same answer, ${favoured}, so the map does not show what decides ` +
        "between the answers.",
    );
  }
  const gap = Math.abs(clean - corrupted);
  if (gap < SMALL_LOGIT_GAP) {
    warnings.push(`The two scores differ by only ${fixed(gap)}, which inflates every share.`);
  }
  if (clean < corrupted) warnings.push(SWAPPED);
  const probability = Math.exp(answer.logprobs.values[step]);
  if (probability < UNLIKELY) {
    const likeliest = bidiIsolate(tokenLabel(answer.top_tokens[step][0]));
    warnings.push(
      `After the clean prompt, the model gives ${metric.labels[0]} only ${percent(probability, 1)}, ` +
        `and would say ${likeliest}. Do the answers belong to these prompts?`,
    );
  }
  return warnings;
}

const embeddingRequest = (body) => encodeRequest({ ...body, pooling: "model" });

/** How far an embedding lies along the line from the corrupted prompt's to the clean prompt's. */
function embeddingShift(responses) {
  const [clean, corrupted] = responses.map((response) => response.embedding.values);
  const fromCorrupted = (vector) => vector.map((value, channel) => value - corrupted[channel]);
  const line = fromCorrupted(clean);
  const length = Math.sqrt(dot(line, line)) || 1;
  return {
    name: "How far the embedding lies from the corrupted prompt's, towards the clean prompt's",
    request: embeddingRequest,
    score: (result) => dot(fromCorrupted(result.embedding.values), line) / length,
  };
}

/** Why these prompts and answers allow no patching, if so. */
function validate([clean, corrupted], answers) {
  const length = clean.input_ids.length;
  const [first] = differingPositions(clean, corrupted);
  if (length !== corrupted.input_ids.length) {
    const tokens = [clean, corrupted].map((prompt) => sourceLabels(prompt)[first] ?? "nothing");
    return (
      `The clean prompt has ${pluralize(length, "token")}, and the corrupted one ` +
      `${corrupted.input_ids.length}. Reword one, so that their tokens line up. ` +
      `They first differ at token ${first}: ${tokens.map(bidiIsolate).join(" against ")}.`
    );
  }
  if (first === undefined && differInTruncatedText(clean, corrupted)) {
    return `The prompts differ only in what was cut off at ${length} tokens. Shorten them.`;
  }
  if (first === undefined) {
    return "The model reads both prompts as the same tokens. Change a word in one.";
  }
  if (answers.filter(Boolean).length === 1) {
    const missing = ROLES[answers.indexOf("")];
    return `The ${missing} answer is empty. Give both answers, or neither to compare the embeddings.`;
  }
  return undefined;
}

/**
 * The metric for these answers: {metric, warningsFor(scores)}, {inputError}, or undefined while it
 * loads.
 */
function useMetric(inputs, answers, unpatched) {
  if (!answers.some(Boolean)) {
    const embeddings = useBoth(unpatched.map(embeddingRequest));
    return embeddings && { metric: embeddingShift(embeddings), warningsFor: () => [] };
  }
  const scoring = answers.map((target) => predictionRequest({ ...inputs[0], target }));
  const targets = useBoth(scoring, "answer");
  if (!targets) return undefined;
  const step = firstDifferingStep(...targets);
  if (step === -1) {
    return { inputError: "The model reads both answers as the same tokens. Change one." };
  }
  const metric = logitDifference(targets, step);
  return { metric, warningsFor: (scores) => answerWarnings(metric, scores, targets[0], step) };
}

/**
 * Scores both prompts with no patch. `inputs` are the clean and the corrupted prompt's fields, and
 * `answers` their answers, or "".
 *
 * Returns {clean, corrupted}, each a response of /encode, once all that is needed has come. They
 * have an `inputError` beside them, or else a `score` each, the `answers`, the `metric`, a
 * request's `options`, any `warnings`, and the `secondsPerRun` of the model.
 */
export function useExperiment(inputs, answers) {
  const prompts = useBoth(inputs.map(pooledRequest));
  if (!prompts) return undefined;
  const [clean, corrupted] = prompts;
  const invalid = (inputError) => ({ clean, corrupted, inputError });
  const inputError = validate(prompts, answers);
  if (inputError) return invalid(inputError);

  const options = { max_length: inputs[0].max_length, bias_scale: inputs[0].bias_scale };
  const unpatched = prompts.map((prompt) => ({ ...options, input_ids: [prompt.input_ids] }));
  const scoring = useMetric(inputs, answers, unpatched);
  if (!scoring) return undefined;
  if (scoring.inputError) return invalid(scoring.inputError);

  const { metric } = scoring;
  const runs = useBoth(unpatched.map(metric.request));
  if (!runs) return undefined;
  const scores = runs.map(metric.score);
  if (Math.abs(scores[0] - scores[1]) < MIN_DIFFERENCE) {
    return invalid("Both prompts get the same score, so a patch has nothing to restore.");
  }
  const warnings = scoring.warningsFor(scores);
  if (differInTruncatedText(clean, corrupted)) {
    warnings.push("The prompts also differ in what was cut off, which the model did not read.");
  }
  return {
    clean: { ...clean, score: scores[0] },
    corrupted: { ...corrupted, score: scores[1] },
    answers,
    metric,
    options,
    warnings,
    secondsPerRun: Math.min(...runs.map((run) => run.seconds)),
  };
}
