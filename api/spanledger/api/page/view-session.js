// A session's turns, calls and rounds. This is the only view that changes while it is open.
import { query } from "./address.js";
import { get, openSocket, path } from "./api.js";
import { callColumns, ofAnswer, outcome, subagentsSection } from "./calls.js";
import { el, refill } from "./dom.js";
import { costOf, count, counted, duration, text, tokensOf } from "./format.js";
import { choices, detail, heading, link, problem, section, status, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { measured, name, number, table, word } from "./table.js";
import { adviceSection, cacheFigure, figure, figures, priceDate, spendFigures } from "./totals.js";

const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 5000;
const REFRESH_MS = 300;
// A turn's end and a tool call change the totals too, and bring no round.
const POLL_MS = 3000;
// A server that hangs keeps its sockets open, so only a late answer shows it.
const PATIENCE_MS = 4000;
const GIVE_UP_MS = 60_000;

export async function sessionView(id) {
  const pages = {
    turns: new Paging("turns", 50, "turns"),
    calls: new Paging("calls", 50, "calls"),
    rounds: new Paging("rounds", 20, "rounds"),
  };
  const offsets = Object.fromEntries(Object.entries(pages).map(([name, paging]) => [name, paging.offset]));
  const request = { id, limit: pages.turns.size, round_limit: pages.rounds.size, ...offsets };
  const [connection, trouble, content] = [el("span", { role: "status" }), el("div"), el("div")];
  let shownAt = null;
  let fault = null;

  function showState(newFault, ...notices) {
    fault = newFault;
    content.classList.toggle("stale", fault != null);
    refill(trouble, notices);
    showConnection();
  }

  function showConnection() {
    refill(connection, status(feed.isOpen ? (fault ?? "live") : feed.hasClosed ? "reconnecting" : "connecting"));
  }

  function showStale(error) {
    const age = shownAt && warning(`The figures below are from ${shownAt.toISOString().slice(11, 19)} UTC.`);
    showState("not_answering", error, age);
  }

  function showAbsent() {
    refill(content);
    if (shownAt) showState("deleted", warning("This session is no longer in the ledger. It may have been pruned."));
    else showState(null, el("p.notice", "This session has no spans. Waiting for its first…"));
  }

  async function refresh() {
    const watchdog = setTimeout(() => showStale(warning("The server is not answering.")), PATIENCE_MS);
    try {
      refill(content, sections(await get("_page/session", request, { timeoutMs: GIVE_UP_MS }), pages));
      shownAt = new Date();
      showState(null);
    } catch (error) {
      if (error.status === 404) showAbsent();
      else showStale(problem(error));
    } finally {
      clearTimeout(watchdog);
    }
  }

  const refreshSoon = throttled(refresh, REFRESH_MS);
  const refreshIfSeen = () => document.hidden || refreshSoon();
  const feed = followRounds(id, { onRound: refreshIfSeen, onState: showConnection });
  await refresh();
  setInterval(refreshIfSeen, POLL_MS);
  document.addEventListener("visibilitychange", refreshIfSeen);
  const facts = [["Updates: ", connection], link({ compare: true, kind: "sessions", b: id }, "Compare")];
  return [heading(id, { kind: "Session", facts }), trouble, content];
}

function sections(view, pages) {
  const { session, advice, turns, turn_count, subagents, calls, rounds, round_count, unanswered_rounds, labels } = view;
  const turnsHere = turns.filter((turn) => !turn.nested).length;
  const latestRounds = roundsTable(rounds, unanswered_rounds, labels);
  return [
    summary(session, turn_count, advice),
    adviceSection(advice),
    section("rounds", "Rounds, newest first", pages.rounds.around(latestRounds, rounds.length, round_count)),
    section("turns", "Turns", pages.turns.around(turnsTable(turns, turnsHere === turn_count), turnsHere, turn_count)),
    sessionSubagents(subagents, turns),
    section("calls", "Calls", pages.calls.around(callsTable(calls, labels), calls.length, session.call_count)),
    priceDate(view),
  ];
}

function summary(session, turnCount, advice) {
  const mode = el("span.architecture", text(session.tool_invocation_mode));
  const anomalies = session.anomalous_value > 0 && `; ${counted(session.anomalous_value, "turn")} declared another`;
  return figures(
    figure("Architecture", mode, counted(session.fallback_count, "fallback"), anomalies),
    figure("Wall time", duration(session.wall_time_ms), counted(turnCount, "turn")),
    spendFigures(session, advice),
    cacheFigure(session),
  );
}

function turnName({ task_id, turn_number, nested, subject_path }) {
  if (nested) return el("div.nested", link({ task: task_id }, subject_path ?? "Sub-agent"), detail(`in turn ${turn_number}`));
  const label = `Turn ${turn_number}`;
  return [link({ task: task_id }, label), subject_path?.toLowerCase() !== label.toLowerCase() && detail(subject_path)];
}

/** Each turn, followed by the tasks that ran inside it. */
function withNested(turns, compare = () => 0) {
  const families = Map.groupBy(turns, (turn) => turn.turn_number);
  const outermost = turns.filter((turn) => !turn.nested).toSorted(compare);
  return outermost.flatMap((turn) => [turn, ...families.get(turn.turn_number).filter((one) => one.nested)]);
}

function turnsTable(turns, isOnlyPage) {
  const orders = [
    [null, "turn"],
    ["wall_time_ms", isOnlyPage ? "wall time" : "wall time, on this page"],
  ];
  const longestFirst = (a, b) => (b.wall_time_ms ?? -1) - (a.wall_time_ms ?? -1);
  const columns = [
    name("Turn", turnName),
    measured("Wall time", turns, "wall_time_ms", (turn) => duration(turn.wall_time_ms)),
    number("Model time", (turn) => duration(turn.elapsed_ms)),
    number("Calls", (turn) => count(turn.call_count)),
    number("Fallbacks", (turn) => count(turn.fallback_count)),
    number("Tokens", tokensOf),
    number("Cost", costOf),
    word("Status", (turn) => status(turn.status)),
  ];
  return [
    choices("Sort by", "sort", orders, { sectionId: "turns" }),
    table("Turns", columns, withNested(turns, query.get("sort") === "wall_time_ms" ? longestFirst : undefined)),
  ];
}

/** `labels` has each task's `turn_number` and `nested`, by its id. */
function turnColumn(labels) {
  const label = (id) => (Object.hasOwn(labels, id) ? `Turn ${labels[id].turn_number}` : `Task …${id.slice(-8)}`);
  const remark = (id) => Object.hasOwn(labels, id) && labels[id].nested && el("span.detail", " sub-agent");
  return word("Turn", ({ task_id }) => [link({ task: task_id }, label(task_id)), remark(task_id)]);
}

/** The sub-agents of the turns on this page, in the turns' order. */
function sessionSubagents(subagents, turns) {
  const labels = Object.fromEntries(turns.map((turn) => [turn.task_id, turn]));
  const ordered = subagents.toSorted((a, b) => labels[a.task_id]?.turn_number - labels[b.task_id]?.turn_number);
  return subagentsSection(ordered, [turnColumn(labels)]);
}

function callsTable(calls, labels) {
  return table("Calls", [turnColumn(labels), ...callColumns((call) => labels[call.task_id]?.status === "open")], calls);
}

function roundsTable(rounds, unanswered, labels) {
  const answered = (format, field) => (round) => ofAnswer(format, round[field], unanswered[round.round_id]);
  const columns = [
    turnColumn(labels),
    number("Round", (round) => count(round.round_index)),
    number("First text", answered(duration, "ttft_ms")),
    number("Duration", (round) => duration(round.elapsed_ms)),
    number("Input", answered(count, "prompt_tokens")),
    number("Of it cached", answered(count, "cached_tokens")),
    number("Output", answered(count, "completion_tokens")),
    word("Tool or event", (round) => (round.had_event ? "yes" : "no")),
    word("Status", (round) => outcome(unanswered[round.round_id] ?? { status: "answered" })),
  ];
  return table("Rounds", columns, rounds, "No round yet. Each appears here as soon as it is stored.");
}

/** Listens for a session's rounds, and reconnects if need be. Returns `{ isOpen, hasClosed }` and keeps it current. */
function followRounds(sessionId, { onRound, onState }) {
  const feed = { isOpen: false, hasClosed: false };
  let retryMs = FIRST_RETRY_MS;

  function connect() {
    const socket = openSocket(path`sessions/${sessionId}/rounds`);
    socket.onopen = () => {
      feed.isOpen = true;
      retryMs = FIRST_RETRY_MS;
      onState();
    };
    socket.onmessage = onRound;
    socket.onclose = () => {
      Object.assign(feed, { isOpen: false, hasClosed: true });
      setTimeout(connect, retryMs);
      retryMs = Math.min(retryMs * 2, LAST_RETRY_MS);
      onState();
    };
  }

  connect();
  return feed;
}

/** However often it is called, `work` runs once after each delay, and never overlaps itself. No last call is lost. */
function throttled(work, delayMs) {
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
