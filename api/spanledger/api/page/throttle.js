/** However often it is called, `work` runs once after each delay, and never overlaps itself. No last call is lost. */
export function throttled(work, delayMs) {
  let isWanted = false;
  let isBusy = false;
  return async () => {
    isWanted = true;
    if (isBusy) return;
    isBusy = true;
    try {
      while (isWanted) {
        await new Promise((resolve) => setTimeout(resolve, delayMs));
        isWanted = false;
        await work();
      }
    } finally {
      isBusy = false;
    }
  };
}
