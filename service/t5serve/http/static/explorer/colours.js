// No scale depends on telling red from green: amounts differ in lightness, and signs are blue against orange.

export const darkMode = matchMedia("(prefers-color-scheme: dark)");

const STOPS = {
  light: {
    amount: ["#f5f8fc", "#b9d9ee", "#5a9fd4", "#2558a8", "#101f55"],
    signed: ["#173f86", "#72aadb", "#f6f5f2", "#f0a04b", "#8a3a00"],
  },
  dark: {
    amount: ["#10141d", "#1d3d70", "#2f7fbd", "#86cbe6", "#f6fbe4"],
    signed: ["#b5dcff", "#3474b8", "#171a21", "#b26218", "#ffd9a0"],
  },
};

const channels = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
const ramps = new Map();

/** 256 colours as [r, g, b], in the current theme. */
export function rampOf(scale) {
  const stops = STOPS[darkMode.matches ? "dark" : "light"][scale.ramp];
  if (!ramps.has(stops)) {
    const ramp = Array.from({ length: 256 }, (_, level) => {
      const position = (level / 255) * (stops.length - 1);
      const below = Math.min(Math.floor(position), stops.length - 2);
      const [from, to] = [channels(stops[below]), channels(stops[below + 1])];
      return from.map((start, channel) => Math.round(start + (to[channel] - start) * (position - below)));
    });
    ramps.set(stops, ramp);
  }
  return ramps.get(stops);
}

export const levelOf = (scale, value) => Math.max(0, Math.min(255, Math.round(255 * scale.place(value))));

/** A value's colour, and a colour for text on it. */
export function coloursOf(scale, value) {
  const [r, g, b] = rampOf(scale)[levelOf(scale, value)];
  const luminance = 0.2126 * (r / 255) ** 2.2 + 0.7152 * (g / 255) ** 2.2 + 0.0722 * (b / 255) ** 2.2;
  return { ground: `rgb(${r} ${g} ${b})`, ink: luminance > 0.18 ? "#000" : "#fff" };
}

export function shade(node, scale, value) {
  const { ground, ink } = coloursOf(scale, value);
  Object.assign(node.style, { backgroundColor: ground, color: ink });
}

// A scale places a value between 0 and 1 on its ramp, and has [value, label] ticks for its legend.

/** The same for every head, so that heads can be compared. The square root keeps small weights visible. */
export const WEIGHTS = {
  ramp: "amount",
  place: Math.sqrt,
  ticks: [0, 0.05, 0.25, 0.5, 1].map((value) => [value, String(value)]),
};

export function signedScale(magnitude) {
  const limit = Number(magnitude.toPrecision(2)) || 1;
  const ticks = [
    [-limit, `≤ −${limit}`],
    [0, "0"],
    [limit, `≥ ${limit}`],
  ];
  return { ramp: "signed", place: (value) => 0.5 + value / (2 * limit), ticks };
}

export function countScale(count) {
  const ticks = [0, count >> 1, count - 1].map((value) => [value, String(value)]);
  return { ramp: "amount", place: (value) => value / (count - 1), ticks };
}
