// Arithmetic on {rows, columns, values}, with the values in row order.

const VALUES_BETWEEN_PAUSES = 65536;

export const range = (count) => Array.from({ length: count }, (_, index) => index);
export const rowOf = ({ columns, values }, row) => values.subarray(row * columns, (row + 1) * columns);
export const at = ({ columns, values }, row, column) => values[row * columns + column];
export const zeros = (rows, columns) => ({ rows, columns, values: new Float32Array(rows * columns) });

/** Let the browser handle input and paint. A timer would do, but is slowed to one a second in a hidden tab. */
export async function pause(signal) {
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
  port1.close();
  signal.throwIfAborted();
}

export async function eachRow({ rows, columns }, signal, work) {
  const step = Math.ceil(VALUES_BETWEEN_PAUSES / columns);
  for (let row = 0; row < rows; row++) {
    work(row);
    if (row % step === step - 1) await pause(signal);
  }
}

export function dot(a, b) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

/** The log of the softmax's denominator. Subtracting the largest score first keeps exp from overflowing. */
export function logSumExp(scores) {
  let largest = -Infinity;
  for (let i = 0; i < scores.length; i++) largest = Math.max(largest, scores[i]);
  let sum = 0;
  for (let i = 0; i < scores.length; i++) sum += Math.exp(scores[i] - largest);
  return largest + Math.log(sum);
}

/** At most rows × columns. Each block keeps its value farthest from 0, where a mean would wash out a thin line. */
export function shrink(matrix, maxRows, maxColumns) {
  if (matrix.rows <= maxRows && matrix.columns <= maxColumns) return matrix;
  const small = zeros(Math.min(matrix.rows, maxRows), Math.min(matrix.columns, maxColumns));
  const blocks = Int32Array.from(range(matrix.columns), (column) => (column * small.columns) / matrix.columns);
  for (let row = 0; row < matrix.rows; row++) {
    const from = rowOf(matrix, row);
    const to = rowOf(small, Math.floor((row * small.rows) / matrix.rows));
    for (let column = 0; column < from.length; column++) {
      if (Math.abs(from[column]) > Math.abs(to[blocks[column]])) to[blocks[column]] = from[column];
    }
  }
  return small;
}

/** The magnitude that 98% of the values stay under. T5 has outliers that would leave all else colourless. */
export function usualMagnitude({ values }) {
  const count = Math.min(values.length, 4099); // a prime, so the sample does not follow a column or a diagonal
  const sample = Float32Array.from(range(count), (i) => Math.abs(values[Math.floor((i * values.length) / count)]));
  return sample.sort()[Math.floor(0.98 * count)];
}
