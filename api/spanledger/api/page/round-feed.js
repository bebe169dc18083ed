// Follows a session's rounds over the WebSocket, and reconnects when it closes.
import { openSocket, path } from "./api.js";

const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 5000;

/** Returns `{ state, rounds }` and keeps it current. `rounds` maps ids to rounds, in the order they came. */
export function followRounds(sessionId, onChange) {
  const feed = { state: "connecting", rounds: new Map() };
  let retryMs = FIRST_RETRY_MS;

  function connect() {
    const socket = openSocket(path`sessions/${sessionId}/rounds`);
    socket.onopen = () => {
      // Every round is sent again, but not the retractions that were missed.
      feed.rounds.clear();
      feed.state = "live";
      retryMs = FIRST_RETRY_MS;
      onChange();
    };
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.type === "round_stats") feed.rounds.set(message.round_id, message);
      if (message.type === "round_retracted") feed.rounds.delete(message.round_id);
      onChange();
    };
    socket.onclose = () => {
      feed.state = "reconnecting";
      setTimeout(connect, retryMs);
      retryMs = Math.min(retryMs * 2, LAST_RETRY_MS);
      onChange();
    };
  }

  connect();
  return feed;
}
