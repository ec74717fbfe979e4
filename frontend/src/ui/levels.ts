import type { Sound } from "../audio/sound";
import { element } from "./dom";

const BAR_MS = 60;
const BAR_PIXELS = 3;
const PITCH_PIXELS = 5;
const FLOOR_DECIBELS = -55;
const RANGE_DECIBELS = 42;

/** The last few seconds of one voice, as bars that scroll. */
class Trace {
  private bars: number[] = [];

  constructor(private readonly canvas: HTMLCanvasElement) {
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  /** Returns the bar's height, from 0 to 1. */
  add(level: number): number {
    const height = Math.min(Math.max((20 * Math.log10(level) - FLOOR_DECIBELS) / RANGE_DECIBELS, 0), 1);
    this.bars = [height, ...this.bars.slice(0, this.canvas.clientWidth / PITCH_PIXELS)];
    this.draw();
    return height;
  }

  clear() {
    this.bars = [];
    this.draw();
  }

  private draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    const pen = this.canvas.getContext("2d");
    if (!pen) return;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = getComputedStyle(this.canvas).color;
    for (let index = 0; index < Math.floor(width / PITCH_PIXELS); index++) {
      const bar = this.bars[index] ?? 0;
      const size = Math.max(bar * height, BAR_PIXELS);
      pen.globalAlpha = 0.3 + 0.7 * Math.sqrt(bar);
      pen.beginPath();
      pen.roundRect(width - (index + 1) * PITCH_PIXELS, (height - size) / 2, BAR_PIXELS, size, BAR_PIXELS / 2);
      pen.fill();
    }
  }
}

export class Levels {
  private readonly agent = new Trace(element("agent-level"));
  private readonly user = new Trace(element("user-level"));
  private timer?: number;

  follow(sound: Sound) {
    this.timer = setInterval(() => {
      this.user.add(sound.level("user"));
      this.glow(this.agent.add(sound.level("agent")));
    }, BAR_MS);
  }

  stop() {
    clearInterval(this.timer);
    this.agent.clear();
    this.user.clear();
    this.glow(0);
  }

  private glow(height: number) {
    element("orb").style.setProperty("--level", height.toFixed(2));
  }
}
