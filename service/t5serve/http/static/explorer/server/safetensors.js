// Reads the API's binary form. A tensor is {dtype, shape, values}.

const ARRAYS = { F32: Float32Array, BF16: Uint16Array, I32: Int32Array };

/**
 * The response's fields with its tensors among them. For /encode and /decode they are the first
 * result's, and `results` has them all.
 */
export function readSafetensors(buffer) {
  const headerBytes = Number(new DataView(buffer).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, headerBytes)));
  const { __metadata__: metadata, ...tensors } = header;
  const response = JSON.parse(metadata.response);
  const results = response.results ?? [response];
  for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries(tensors)) {
    const size = shape.reduce((product, length) => product * length, 1);
    const values = new ARRAYS[dtype](buffer, 8 + headerBytes + offsets[0], size);
    const [index, field] = response.results ? name.split(".") : [0, name];
    results[index][field] = { dtype, shape, values };
  }
  return { ...results[0], results };
}

/** One of the matrices in a tensor's last two axes, counting along all the axes before them. */
export function matrixOf(tensor, index = 0) {
  const [rows, columns] = tensor.shape.slice(-2);
  const values = tensor.values.subarray(index * rows * columns, (index + 1) * rows * columns);
  if (tensor.dtype !== "BF16") return { rows, columns, values };

  // A bfloat16 is the upper half of a float32.
  const bits = new Uint32Array(values);
  for (let i = 0; i < bits.length; i++) bits[i] <<= 16;
  return { rows, columns, values: new Float32Array(bits.buffer) };
}
