// Arithmetic on matrices. A matrix is {rows, columns, values}, with the values in row order.

export const range = (count) => Array.from({ length: count }, (_, index) => index);
export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));

/** The indices up to `count`, in groups of at most `size`. */
export function chunkedRange(count, size) {
  const indices = range(count);
  const groups = [];
  for (let first = 0; first < count; first += size) groups.push(indices.slice(first, first + size));
  return groups;
}

export function zeros(rows, columns) {
  return { rows, columns, values: new Float32Array(rows * columns) };
}

export function rowOf({ columns, values }, row) {
  return values.subarray(row * columns, (row + 1) * columns);
}

export function at({ columns, values }, row, column) {
  return values[row * columns + column];
}

export function dot(a, b) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

export function indexOfLargest(values) {
  let best = 0;
  for (let i = 1; i < values.length; i++) {
    if (values[i] > values[best]) best = i;
  }
  return best;
}

/** The log of the softmax's denominator. Subtracting the largest score keeps exp finite. */
export function logSumExp(scores) {
  const largest = scores[indexOfLargest(scores)];
  let sum = 0;
  for (let i = 0; i < scores.length; i++) sum += Math.exp(scores[i] - largest);
  return largest + Math.log(sum);
}

/**
 * Downsamples a matrix. Each block keeps its value farthest from 0, since a mean would wash out a
 * thin line. NaN is a cell with no value.
 */
export function maxPool(matrix, maxRows, maxColumns) {
  if (matrix.rows <= maxRows && matrix.columns <= maxColumns) return matrix;
  const small = zeros(Math.min(matrix.rows, maxRows), Math.min(matrix.columns, maxColumns));
  small.values.fill(NaN);
  for (let row = 0; row < matrix.rows; row++) {
    const from = rowOf(matrix, row);
    const to = rowOf(small, Math.floor((row * small.rows) / matrix.rows));
    for (let column = 0; column < matrix.columns; column++) {
      const block = Math.floor((column * small.columns) / matrix.columns);
      const isStronger = Number.isNaN(to[block]) || Math.abs(from[column]) > Math.abs(to[block]);
      if (isStronger) to[block] = from[column];
    }
  }
  return small;
}

/** A copy with NaN above the diagonal. */
export function lowerTriangle(matrix) {
  const lower = { ...matrix, values: Float32Array.from(matrix.values) };
  for (let row = 0; row < matrix.rows; row++) rowOf(lower, row).fill(NaN, row + 1);
  return lower;
}

/** The magnitude that a `share` of the values stay under, from a sample of them. */
export function absoluteQuantile(values, share) {
  // A prime, so that the sample follows no column and no diagonal.
  const sample = new Float32Array(Math.min(values.length, 4099));
  for (let i = 0; i < sample.length; i++) {
    sample[i] = Math.abs(values[Math.floor((i * values.length) / sample.length)]);
  }
  return sample.sort()[Math.floor(share * sample.length)];
}

/**
 * Lets the browser handle input. A timer would do, but is slowed to one a second in a hidden tab.
 */
export async function yieldToBrowser(signal) {
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
  port1.close();
  signal.throwIfAborted();
}
