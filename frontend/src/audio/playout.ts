import { FULL_SCALE, isQuiet, SAMPLE_RATE } from "./samples";

const STEP = 0.02 * SAMPLE_RATE;
const LEAST_CUSHION = 2 * STEP;
const MOST_CUSHION = 10 * STEP;
/** Speech is dropped only from a backlog longer than this. */
const MOST_WAITING = 2 * SAMPLE_RATE;

/** A jitter buffer whose cushion grows with each dropout, and which catches up during pauses. */
export class Playout {
  dropouts = 0;
  /** Samples not yet played. */
  waiting = 0;
  private readonly pieces: Int16Array[] = [];
  private played = 0;
  private cushion = LEAST_CUSHION;
  private speaking = false;

  push(frame: Int16Array) {
    const quiet = isQuiet(frame);
    if (!this.waiting) {
      if (this.speaking && !quiet) {
        this.dropouts++;
        this.cushion = Math.min(this.cushion + STEP, MOST_CUSHION);
      }
      this.add(new Int16Array(this.cushion));
    }
    const excess = this.waiting - this.cushion;
    if (quiet) this.cushion = Math.max(this.cushion - 1, LEAST_CUSHION);
    if (this.waiting < MOST_WAITING)
      this.add(quiet && !this.speaking && excess > STEP ? frame.subarray(excess) : frame);
    this.speaking = !quiet;
  }

  next(): number {
    const piece = this.pieces[0];
    if (!piece) return 0;
    const sample = piece[this.played++] ?? 0;
    this.waiting--;
    if (this.played === piece.length) {
      this.pieces.shift();
      this.played = 0;
    }
    return sample / FULL_SCALE;
  }

  private add(piece: Int16Array) {
    if (!piece.length) return;
    this.pieces.push(piece);
    this.waiting += piece.length;
  }
}
