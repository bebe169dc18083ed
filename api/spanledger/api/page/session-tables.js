// A session's turns, calls and rounds.
import { query } from "./address.js";
import { CALL_COLUMNS } from "./calls.js";
import { costOf, count, duration, tokensOf } from "./format.js";
import { choices, detail, link, status } from "./layout.js";
import { measured, name, number, table, word } from "./table.js";

function turnName({ task_id, turn_index, subject_path }) {
  const label = `Turn ${turn_index}`;
  return [link({ task: task_id }, label), subject_path?.toLowerCase() !== label.toLowerCase() && detail(subject_path)];
}

export function turnsTable(turns, isOnlyPage) {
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
    table("Turns", columns, query.get("sort") === "wall_time_ms" ? turns.toSorted(longestFirst) : turns),
  ];
}

/** `turnNumbers` maps task ids to numbers, for the turns that have been fetched. */
function turnColumn(turnNumbers) {
  const label = (id) => (turnNumbers.has(id) ? `Turn ${turnNumbers.get(id)}` : `Task …${id.slice(-8)}`);
  return word("Turn", ({ task_id }) => link({ task: task_id }, label(task_id)));
}

export function callsTable(calls, turnNumbers) {
  return table("Calls", [turnColumn(turnNumbers), ...CALL_COLUMNS], calls);
}

export function roundsTable(rounds, turnNumbers) {
  const columns = [
    turnColumn(turnNumbers),
    number("Round", (round) => count(round.round_index)),
    number("First text", (round) => duration(round.ttft_ms)),
    number("Duration", (round) => duration(round.elapsed_ms)),
    number("Input", (round) => count(round.prompt_tokens)),
    number("Of it cached", (round) => count(round.cached_tokens)),
    number("Output", (round) => count(round.completion_tokens)),
    word("Tool or event", (round) => (round.had_event ? "yes" : "no")),
  ];
  return table("Rounds", columns, rounds, "No round yet. Each appears here as soon as it is stored.");
}
