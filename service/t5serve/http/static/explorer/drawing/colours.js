// No scale depends on telling red from green: amounts differ in lightness, and signs are blue
// against orange.
//
// A scale is {colormap, normalize, ticks}. It maps a value to between 0 and 1, on one of the
// theme's colormaps, and has [value, label] ticks for its colour bar.

import { clamp, range } from "../matrix.js";

export const NUM_LEVELS = 256;

function channelsOf(hex) {
  return [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
}

/** A colour for each level, as [r, g, b], evenly through the `stops`. */
function colormap(stops) {
  return range(NUM_LEVELS).map((level) => {
    const position = (level / (NUM_LEVELS - 1)) * (stops.length - 1);
    const below = Math.min(Math.floor(position), stops.length - 2);
    const from = channelsOf(stops[below]);
    const to = channelsOf(stops[below + 1]);
    return range(3).map((i) => Math.round(from[i] + (to[i] - from[i]) * (position - below)));
  });
}

export const LIGHT = {
  ground: "#ffffff",
  ink: "#1a202b",
  muted: "#586273",
  line: "#c3c9d3",
  mark: "#c24e00",
  amount: colormap(["#f5f8fc", "#b9d9ee", "#5a9fd4", "#2558a8", "#101f55"]),
  signed: colormap(["#173f86", "#72aadb", "#f6f5f2", "#f0a04b", "#8a3a00"]),
};

const DARK = {
  ground: "#181c25",
  ink: "#e5e9f0",
  muted: "#9ca6b7",
  line: "#414a5c",
  mark: "#ffab5c",
  amount: colormap(["#10141d", "#1d3d70", "#2f7fbd", "#86cbe6", "#f6fbe4"]),
  signed: colormap(["#b5dcff", "#3474b8", "#171a21", "#b26218", "#ffd9a0"]),
};

export const darkMode = matchMedia("(prefers-color-scheme: dark)");
export const pageTheme = () => (darkMode.matches ? DARK : LIGHT);

export function levelOf(scale, value) {
  return clamp(Math.round((NUM_LEVELS - 1) * scale.normalize(value)), 0, NUM_LEVELS - 1);
}

/** A value's colour, and a colour for text on it. */
export function coloursOf(scale, value, theme) {
  const [red, green, blue] = theme[scale.colormap][levelOf(scale, value)];
  const linear = (channel) => (channel / 255) ** 2.2;
  const luminance = 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue);
  return { ground: `rgb(${red},${green},${blue})`, ink: luminance > 0.18 ? "#000" : "#fff" };
}

export function shade(node, scale, value) {
  const { ground, ink } = coloursOf(scale, value, pageTheme());
  node.style.backgroundColor = ground;
  node.style.color = ink;
}

const plainTicks = (values) => values.map((value) => [value, String(value)]);

/** One scale for all heads, so they can be compared. The square root shows small weights. */
export const WEIGHTS = {
  colormap: "amount",
  normalize: Math.sqrt,
  ticks: plainTicks([0, 0.05, 0.25, 0.5, 1]),
};

export function amountScale(largest) {
  return {
    colormap: "amount",
    normalize: (value) => value / (largest || 1),
    ticks: plainTicks([0, Math.round(largest / 2), largest]),
  };
}

export function signedScale(magnitude) {
  const limit = Number(magnitude.toPrecision(2)) || 1;
  return {
    colormap: "signed",
    normalize: (value) => 0.5 + value / (2 * limit),
    ticks: [
      [-limit, `≤ −${limit}`],
      [0, "0"],
      [limit, `≥ ${limit}`],
    ],
  };
}
