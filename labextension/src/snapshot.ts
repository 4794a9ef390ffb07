/** What every view shows. It mirrors nbtrain/views/model/snapshot.py, and decodes nbtrain/views/model/wire.py. */

export const FORMAT = 3;

export type Numbers = Float32Array | Float64Array | Int32Array | Int16Array | Uint8Array;
export type Range = [number, number];

export type Labels = [title: string, names: string[]][];

export interface Progress {
  phase: string;
  epoch: number;
  total_steps: number | null;
  total_epochs: number | null;
  examples: number;
  steps_per_second: number | null;
  examples_per_second: number | null;
  flops_per_second: number | null;
  peak_flops: number | null;
  /** For training, under `max_time`. */
  seconds_left: number | null;
  seconds: number;
  device_seconds: number;
  data_seconds: number;
  other_seconds: Map<string, number>;
  checkpoint: number | null;
  devices: string[];
  memory: [peak: number, limit: number][];
  lr_scale: number;
  error: string;
  has_data: boolean;
  /** The running fit's id, the orders that it takes, and the receipts for its latest. */
  fit: string;
  controls: Action[];
  receipts: Map<string, string | number | null>[];
}

export type Action = "stop" | "pause" | "unpause" | "save" | "evaluate" | "lr-scale";

export interface Order {
  action: Action | "stop-sweep";
  value?: number;
}

export interface Band {
  steps: Numbers;
  low: Numbers;
  high: Numbers;
}

export interface Points {
  steps: ArrayLike<number>;
  values: ArrayLike<number>;
}

/** Each value is the recorded one at its step, finite or not. */
export interface Series {
  key: string;
  chart: string;
  label: string;
  last: number;
  steps: Numbers;
  values: Numbers;
  /** Only if some steps are left out: the mean of each bucket of steps. */
  means: Points | null;
  band: Band | null;
  /** In a comparison that is thinned: at the same steps for all runs. */
  sample?: Points | null;
  /** In a comparison: its steps are epochs, and the others' are not. */
  by_epoch?: boolean;
}

export interface ReplicaColumn {
  key: string;
  group: string;
  steps: Numbers;
  values: Numbers;
  overall: Numbers;
  strays: { replica: number; reason: "high" | "low" | "not finite" }[];
}

export interface Picture {
  step: number;
  form: "array" | "histogram" | "image" | "table" | "text";
  shape: number[];
  dtype: string;
  stats: Map<string, number>;
  values: Numbers;
  /** If `values` are not all of the array: their part of it, and the cells that each stands for. */
  window: Range[] | null;
  blocks: number[];
  text: string;
  caption: string;
  note: string;
  /** If they are not those of the `TensorView`. */
  labels: Labels | null;
  /** A mask's, with their colours. */
  classes: Map<string, string>;
}

export interface TensorView {
  key: string;
  count: number;
  steps: Numbers;
  pictures: Picture[];
  labels: Labels;
}

/** `values` is `[steps, kinds, parameters]`, at some of the `count` steps that have them. */
export interface LayersView {
  kinds: string[];
  names: string[];
  count: number;
  steps: Numbers;
  values: Numbers;
}

/** An explanation. It mirrors nbtrain/tracking/format/explanations.py. A table's first row is its head. */
export interface Summary {
  step: number;
  exact: boolean;
  sentence: string;
  notes: string[];
  examples: string[][];
  pictures: string[];
  layers: string[][];
  place: string;
  code: string;
  advice: string;
  lines: string[];
}

/** With neither, no kernel that is free has the run's Trainer. */
export interface Answer {
  summary?: Summary;
  error?: string;
}

/** What to type. nbtrain/tracking/read/ways.py makes all of these. */
export interface Way {
  advice: string;
  lines: string[];
  later: string;
}

/** What a cell's saved output may lack. With only a version, nothing has changed. */
export type Advice = { version: string } & Partial<
  Pick<RunView, "status" | "step" | "way" | "asking" | "explanations">
>;

export interface Change {
  step: number;
  name: string;
  value: string;
}

export interface RunView {
  name: string;
  id: string;
  path: string;
  source: "trainer" | "track" | "tensorboard";
  status: string;
  step: number;
  progress: Progress;
  config: Map<string, string>;
  provenance: Map<string, string>;
  recipe: Map<string, string>;
  /** The same for runs that are seeds of one another, and empty without a recipe. */
  kind: string;
  /** It differs whenever the run has changed. */
  version: string;
  /** It differs whenever values that were shown may no longer be the run's. */
  history: string;
  way: Way;
  /** With `{step}` in the place of a step. */
  asking: Way;
  stopping: string;
  code: string;
  clock: Band | null;
  series: Series[];
  replicas: ReplicaColumn[];
  tensors: TensorView[];
  changes: Change[];
  more_changes: number;
  parent: [name: string, step: number] | null;
  layers: LayersView | null;
  spikes: { key: string; count: number; largest: { steps: Numbers; values: Numbers } } | null;
  explanations: Summary[];
  more_explanations: number;
  diverged: boolean;
  /** It was set aside, and belongs to no group. */
  abandoned: boolean;
  tags: string[];
  notes: string;
  /** By a metric's title. */
  extremes: Map<string, [low: number, lowStep: number, high: number, highStep: number]>;
}

/** In a comparison, the keys that share a chart and a column. Each run has one of them. */
export interface Metric {
  title: string;
  keys: string[];
  lower_is_better: boolean;
}

/** Where two runs part. The first row of `settings` is its head. */
export interface DiffView {
  sentence: string;
  notes: string[];
  settings: string[][];
  code: string;
}

export interface SweepView {
  ended: number;
  count: number;
}

export interface Snapshot {
  runs: RunView[];
  compare: boolean;
  left_out: number;
  notes: string[];
  metrics: Metric[];
  group_by: string[] | null;
  sweep: SweepView | null;
  diff: DiffView | null;
  /** From a server: where the runs that were asked for are now. */
  places: [path: string, id: string][];
}

export interface Query {
  steps?: Range | null;
  filter?: string;
  tensor?: string;
  step?: number;
  window?: Range[];
}

/** What the place that shows a dashboard can do for it now. A report can do nothing. */
export interface Source {
  readonly canQuery: boolean;
  /** Whether `order` is known to work. A kernel that is `blocked` takes only an Interrupt. */
  readonly steering: "sure" | "blocked" | null;
  /** Sends that Interrupt, where the page has a way to. */
  readonly interrupt?: () => void;
  query(query: Query): Promise<Snapshot>;
  /** Resolves to the order's id once it is on its way, and rejects with the reason if it is not. */
  order(run: RunView, order: Order): Promise<string>;
  explain(run: RunView, step: number): Promise<Answer>;
}

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int16: Int16Array,
  uint8: Uint8Array,
};

/** JupyterLab gives a message's buffers as DataViews, and Colab as Uint8Arrays. */
export function decode({ buffer, byteOffset, byteLength }: ArrayBufferView): Snapshot {
  const bytes = new Uint8Array(buffer, byteOffset, byteLength);
  const view = new DataView(buffer, byteOffset, byteLength);
  const start = 4 + view.getUint32(0, true);
  const snapshot: Snapshot = JSON.parse(
    new TextDecoder().decode(bytes.subarray(4, start)),
    (_, value) => {
      if (value?.$array) {
        const [type, offset, size] = value.$array as [keyof typeof ARRAYS, number, number];
        const array = new ARRAYS[type](size);
        const [own, width] = [new Uint8Array(array.buffer), array.BYTES_PER_ELEMENT];
        for (let plane = 0, from = start + offset; plane < width; plane++) {
          for (let i = plane; i < own.length; i += width) own[i] = bytes[from++]!;
        }
        return array;
      }
      return value?.$number ? Number(value.$number) : value?.$map ? new Map(value.$map) : value;
    },
  );
  for (const { series, replicas } of snapshot.runs) {
    for (const column of replicas) {
      const own = series.find((one) => one.key === column.key)!;
      own.band ??= bandOf(column, own.steps[0]!);
    }
  }
  return snapshot;
}

function bandOf({ steps, values }: ReplicaColumn, first: number): Band | null {
  const width = values.length / steps.length;
  const [kept, low, high] = [[], [], []] as [number[], number[], number[]];
  steps.forEach((step, i) => {
    const row = [...values.subarray(i * width, (i + 1) * width)].filter(Number.isFinite);
    if (!row.length || step < first) return;
    kept.push(step);
    low.push(Math.min(...row));
    high.push(Math.max(...row));
  });
  const pack = (numbers: number[]) => Float64Array.from(numbers);
  return width > 1 ? { steps: pack(kept), low: pack(low), high: pack(high) } : null;
}

/** A snapshot that has travelled as text: in a saved output, or in a script. */
export async function unpack(text: string): Promise<Snapshot> {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return decode(new DataView(await new Response(stream).arrayBuffer()));
}
