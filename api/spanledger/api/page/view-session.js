// The only view that changes while it is open.
import { get, path } from "./api.js";
import { subagentsSection } from "./calls.js";
import { el, refill } from "./dom.js";
import { counted, duration, text } from "./format.js";
import { heading, link, problem, section, status } from "./layout.js";
import { Paging } from "./paging.js";
import { followRounds } from "./round-feed.js";
import { callsTable, roundsTable, turnsTable } from "./session-tables.js";
import { throttled } from "./throttle.js";
import { adviceSection, cacheFigure, figure, figures, spendFigures } from "./totals.js";

const REDRAW_MS = 100;
const REFRESH_MS = 700;
// A turn's end and a tool call change the totals too, and bring no round.
const POLL_MS = 3000;

export async function sessionView(id) {
  const turnPaging = new Paging("turns", 50, "turns");
  const callPaging = new Paging("calls", 50, "calls");
  const roundPaging = new Paging("rounds", 20, "rounds");
  const [trouble, summary, rounds, lists] = [el("div"), el("div"), el("div"), el("div")];
  const connection = el("span", { role: "status" });
  const turnNumbers = new Map();

  async function refresh() {
    const fetchPage = (paging) => get(path`sessions/${id}/usage`, paging.request);
    try {
      const usage = await fetchPage(turnPaging);
      const { calls } = callPaging.offset === turnPaging.offset ? usage : await fetchPage(callPaging);
      for (const turn of usage.turns) turnNumbers.set(turn.task_id, turn.turn_index);
      const drawTurns = (turns) => turnsTable(turns, turns.length === usage.turn_count);
      const drawCalls = (shown) => callsTable(shown, turnNumbers);
      refill(trouble);
      refill(summary, sessionSummary(usage.session), adviceSection(usage.advice));
      refill(
        lists,
        section("turns", "Turns", turnPaging.show(usage.turns, drawTurns, usage.turn_count)),
        subagentsSection(usage.subagents),
        section("calls", "Calls", callPaging.show(calls, drawCalls, usage.call_count)),
      );
      redrawRounds();
    } catch (error) {
      const waiting = el("p.notice", "This session has no spans yet. Waiting for its first…");
      refill(trouble, error.status === 404 ? waiting : problem(error));
    }
  }

  // One page is drawn at most every REDRAW_MS, however many thousand rounds arrive.
  const redrawRounds = throttled(() => {
    const newestFirst = [...feed.rounds.values()].reverse();
    const draw = (shown) => roundsTable(shown, turnNumbers);
    refill(connection, status(feed.state));
    refill(rounds, roundPaging.show(roundPaging.cut(newestFirst), draw, newestFirst.length));
  }, REDRAW_MS);
  const refreshSoon = throttled(refresh, REFRESH_MS);
  const feed = followRounds(id, () => {
    redrawRounds();
    refreshSoon();
  });

  await refresh();
  setInterval(() => document.hidden || refreshSoon(), POLL_MS);
  const facts = [["Updates: ", connection], link({ compare: true, kind: "sessions", b: id }, "Compare")];
  return [
    heading(id, { kind: "Session", facts }),
    trouble,
    summary,
    section("rounds", "Rounds, newest first", rounds),
    lists,
  ];
}

function sessionSummary(session) {
  const mode = el("span.architecture", text(session.tool_invocation_mode));
  const anomalies = session.anomalous_value > 0 && `; ${counted(session.anomalous_value, "turn")} declared another`;
  return figures(
    figure("Architecture", mode, counted(session.fallback_count, "fallback"), anomalies),
    figure("Wall time", duration(session.wall_time_ms), counted(session.turn_count, "turn")),
    spendFigures(session),
    cacheFigure(session),
  );
}
