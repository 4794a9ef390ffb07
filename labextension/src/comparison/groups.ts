/** Groups of runs, and their means. No DOM. See nbtrain/views/model/compared.py. */

import type { Points, RunView, Series } from "../snapshot";

/** A run that stands alone, or the runs that share some settings. */
export interface Group {
  id: string;
  name: string;
  /** Their places in the snapshot. */
  members: number[];
}

export interface Moments {
  count: number;
  mean: number;
  /** The sample's standard deviation, as pandas has it: NaN for one value. */
  spread: number;
}

export function groupsOf(runs: RunView[], keys: string[] | null): Group[] {
  const groups = new Map<string, Group>();
  runs.forEach((run, index) => {
    if (keys && run.abandoned) return;
    const values = keys?.map((key) => run.config.get(key));
    const id = values ? JSON.stringify(values) : idOf(run);
    const name = keys?.map((key, i) => `${key}=${values![i] ?? "–"}`).join(", ") ?? run.name;
    if (!groups.has(id)) groups.set(id, { id, name: name || "all", members: [] });
    groups.get(id)!.members.push(index);
  });
  return [...groups.values()];
}

/** A copy of a run has its id, and another tool's run has none. */
export function idOf(run: RunView): string {
  return `${run.id} ${run.name}`;
}

export function differing(runs: RunView[]): string[] {
  const keys = new Set(runs.flatMap((run) => [...run.config.keys()]));
  return [...keys].filter((key) => new Set(runs.map((run) => run.config.get(key))).size > 1);
}

/** NaN counts as missing. */
export function moments(all: number[]): Moments {
  const values = all.filter((value) => !Number.isNaN(value));
  const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
  const squares = values.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { count: values.length, mean, spread: Math.sqrt(squares / (values.length - 1)) };
}

/** At each step, over the members that have it. The band is one standard deviation to each side. */
export function meanOf(members: Series[]): { series: Series; moments: Moments[] } {
  const byStep = new Map<number, number[]>();
  for (const member of members) {
    const { steps, values }: Points = (members.length > 1 && member.sample) || member;
    for (let i = 0; i < steps.length; i++) {
      if (!byStep.has(steps[i]!)) byStep.set(steps[i]!, []);
      byStep.get(steps[i]!)!.push(values[i]!);
    }
  }
  const steps = Float64Array.from(byStep.keys()).sort();
  const found = Array.from(steps, (step) => moments(byStep.get(step)!));
  const values = Float64Array.from(found, ({ mean }) => mean);
  const spread = found.flatMap((one, i) => (Number.isFinite(one.spread) ? [i] : []));
  const edge = (sign: number) =>
    Float64Array.from(spread, (i) => values[i]! + sign * found[i]!.spread);
  const series: Series = {
    ...members[0]!,
    steps,
    values,
    last: moments(members.map(({ last }) => last)).mean,
    means: members.some(({ sample }) => sample) ? { steps, values } : null,
    band: { steps: Float64Array.from(spread, (i) => steps[i]!), low: edge(-1), high: edge(1) },
  };
  return { series, moments: found };
}

/** Numbers by their size, also in text. What is missing goes last in both directions. */
export function compare(a: string | number | undefined, b: typeof a, sign = 1): number {
  const missing = (value: typeof a) => Number(value === undefined || Number.isNaN(value));
  if (missing(a) || missing(b)) return missing(a) - missing(b);
  const difference = Number(a) - Number(b);
  const text = () => `${a}`.localeCompare(`${b}`, "en", { numeric: true });
  return sign * (Number.isNaN(difference) ? text() : difference);
}
