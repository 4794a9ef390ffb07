/** A run or a comparison in a tab. */

import { Widget } from "@lumino/widgets";

import { RunPage } from "../catalog/page";
import type { Routes } from "../catalog/routes";

export class Tab extends Widget {
  private readonly page: RunPage;

  constructor(paths: string[], routes: Routes, onMove: () => void) {
    super();
    this.page = new RunPage(paths, routes, () => {
      this.entitle();
      onMove();
    });
    this.entitle();
    this.title.closable = true;
    this.node.style.cssText =
      "background: var(--jp-layout-color0); color: var(--jp-ui-font-color1); outline: none";
    this.node.append(this.page.node);
    this.node.tabIndex = -1;
  }

  get paths(): string[] {
    return this.page.paths;
  }

  private entitle(): void {
    this.title.label = this.page.title;
    this.title.caption = this.paths.slice(0, 20).join("\n");
  }

  override dispose(): void {
    this.page.destroy();
    super.dispose();
  }

  /** JupyterLab's current tab is the one that holds the focus. */
  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }
}
