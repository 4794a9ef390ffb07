/** An image, which a click enlarges. A mask has a legend, and names the class under the pointer. */

import { h, set, write } from "../dom";
import type { Picture, Source } from "../snapshot";

const CARD_WIDTH = 372;

export class ImageViewer {
  readonly node: HTMLElement;
  private readonly image = set(h("img"), { role: "button", tabindex: 0 });
  private readonly legend = h("p.classes");
  private readonly readout = set(h("p.readout"), { role: "status" });
  private readonly pixel = h("canvas").getContext("2d", { willReadFrequently: true })!;
  private key = "";
  private picture!: Picture;

  constructor(
    private readonly card: HTMLElement,
    private readonly source: Source,
  ) {
    const { image } = this;
    this.node = h("div", image, this.legend, this.readout);
    // A figure's text would break up if its pixels were dropped, and a digit's would blur.
    image.addEventListener("load", () =>
      card.classList.toggle(
        "figure",
        image.naturalWidth > CARD_WIDTH && !this.picture.classes.size,
      ),
    );
    image.addEventListener("click", () => this.toggle());
    image.addEventListener("keydown", ({ key }) => key === "Enter" && this.toggle());
    image.addEventListener("pointermove", (event) => write(this.readout, this.classAt(event)));
    image.addEventListener("pointerleave", () => write(this.readout, ""));
  }

  update(key: string, picture: Picture): void {
    [this.key, this.picture] = [key, picture];
    set(this.image, { src: picture.text, alt: key, title: "Click to enlarge" });
    const entries = [...picture.classes].map(([name, colour]) => {
      const patch = h("i");
      patch.style.background = colour;
      return h("span", patch, name);
    });
    this.legend.replaceChildren(...entries);
    this.readout.hidden = !entries.length;
    void this.sharpen();
  }

  private toggle(): void {
    this.card.classList.toggle("enlarged");
    this.card.scrollIntoView({ block: "nearest" });
    void this.sharpen();
  }

  /** A frame has little room. Asked for alone, a picture gets more. */
  private async sharpen(): Promise<void> {
    const { key, picture, source } = this;
    if (!this.card.classList.contains("enlarged") || !source.canQuery) return;
    const answer = await source.query({ tensor: key, step: picture.step }).catch(() => null);
    const found = answer?.runs[0]?.tensors[0]?.pictures[0];
    if (found && picture === this.picture) this.image.src = found.text;
  }

  private classAt({ offsetX, offsetY }: PointerEvent): string {
    const { image, pixel, picture } = this;
    const { naturalWidth: width, naturalHeight: height } = image;
    if (!picture.classes.size || !width) return "";
    const scale = Math.min(image.clientWidth / width, image.clientHeight / height);
    const top = (image.clientHeight - height * scale) / 2;
    const [x, y] = [offsetX, offsetY - top].map((at) => Math.floor(at / scale));
    if (x! >= width || y! < 0 || y! >= height) return "";
    pixel.drawImage(image, x!, y!, 1, 1, 0, 0, 1, 1);
    const channels = [...pixel.getImageData(0, 0, 1, 1).data.subarray(0, 3)];
    const colour = `#${channels.map((one) => one.toString(16).padStart(2, "0")).join("")}`;
    const name = [...picture.classes].find(([, own]) => own === colour)?.[0] ?? "";
    return name && `${picture.shape}` === `${height},${width}` ? `[${y}, ${x}]: ${name}` : name;
  }
}
