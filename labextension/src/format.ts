/** Figures as text, written as nbtrain/views/render/tables.py writes them. */

const GROUPED = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

export function whole(value: number): string {
  return GROUPED.format(value + 0);
}

/** To so many digits, but never to more than the value has. */
export function number(value: number, digits = 4): string {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  digits = Math.min(digits, Math.max(4, ownDigits(value)));
  if (size < 1e9 && (Number.isInteger(value) || size >= 10 ** (digits - 1))) return whole(value);
  return size < 1e-4 ? value.toExponential(digits - 1) : value.toPrecision(digits);
}

export function exact(value: number): string {
  if (Number.isSafeInteger(value)) return whole(value);
  // Past this, the digits of a whole number are not all known.
  if (Number.isInteger(value)) return value.toExponential(Math.min(15, ownDigits(value)) - 1);
  return Number.isFinite(value) ? `${Number(value.toPrecision(ownDigits(value)))}` : number(value);
}

/** Ways to write a value in a small cell, the longest first. Only zero is "0". */
export function inCell(value: number): string[] {
  if (!Number.isFinite(value)) return [number(value), "✕"];
  const size = Math.abs(value);
  const rounded = [3, 2, 1].map((digits) =>
    `${Number(value.toPrecision(digits))}`.replace(/^(-?)0\./, "$1."),
  );
  const texts =
    size >= 1000
      ? [`${Math.round(value)}`, short(value), short(toDigits(value, 2))]
      : Number.isInteger(value)
        ? [`${value}`]
        : size >= 10
          ? [`${Math.round(value)}`]
          : rounded;
  return size && (size < 0.01 || size >= 1e6)
    ? [...texts, value.toExponential(0).replace("+", "")]
    : texts;
}

/** Rounded, unless that would pass the largest number. */
function toDigits(value: number, digits: number): number {
  const rounded = Number(value.toPrecision(digits));
  return Number.isFinite(rounded) ? rounded : value;
}

/** The fewest that give the value back, as a float32 if it is one. */
function ownDigits(value: number): number {
  const round = Math.fround(value) === value ? Math.fround : Number;
  let digits = 1;
  while (digits < 17 && round(Number(value.toPrecision(digits))) !== value) digits++;
  return digits;
}

/** Writes a column's values with one number of decimals, so that they compare at a glance. */
export function aligned(values: number[]): (value: number) => string {
  const sizes = values.map(Math.abs).filter((size) => size > 0 && size < Infinity);
  const usual = sizes.sort((a, b) => a - b)[sizes.length >> 1] ?? 1;
  if (sizes.every(Number.isInteger) || usual < 1e-3 || usual >= 1000) return number;
  const least = usual <= 1 ? (usual < 0.01 ? 5 : 4) : 3 - Math.floor(Math.log10(usual));
  const spread = sizes.at(-1)! - sizes[0]!;
  const decimals = Math.min(
    least + 3,
    Math.max(least, spread ? 1 - Math.floor(Math.log10(spread)) : 0),
  );
  return (value) => {
    const size = Math.abs(value);
    return size < 1e5 && (!size || size >= 10 ** -decimals)
      ? value.toFixed(decimals)
      : number(value, size < 1 ? 2 : 4);
  };
}

export function short(value: number): string {
  const power = Math.floor(Math.log10(Math.abs(value) / 0.9995) / 3);
  if (!Number.isFinite(power) || power < -1 || power > 5) return tick(value, 2);
  const suffix = ["", "k", "M", "G", "T", "P"][Math.max(0, power)];
  return `${Number((value / 1000 ** Math.max(0, power)).toPrecision(3))}${suffix}`;
}

/** An axis label: no trailing zeros, and enough digits to tell neighbours apart. */
export function tick(value: number, digits = 10): string {
  if (!Number.isFinite(value)) return number(value);
  const rounded = toDigits(value, digits);
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : `${rounded}`;
}

export function duration(seconds: number): string {
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes < 60) return `${minutes} min ${Math.round(seconds) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const STATUS_SIGNS = new Map([
  ["running", "●"],
  ["finished", "✓"],
  ["stopped", "■"],
  ["created", "○"],
  ["out of reach", "?"],
]);

export function statusSign(status: string): string {
  return STATUS_SIGNS.get(status) ?? "✕";
}
