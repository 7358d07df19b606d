// This shows the cache's totals, and the causes of misses that have cost the most tokens.

import {bar, byId, make, update} from "./dom.js";
import {count, counted, size} from "./format.js";

const SHOWN_CAUSES = 3;

export function showFigures(status) {
  const {counts} = status;
  const figures = [
    [`${(100 * status.hit_rate).toFixed(1)}%`, "hit rate"],
    [size(status.used_bytes), `of ${size(status.budget_bytes)} in memory`],
    [count(status.checkpoints), "checkpoints"],
    [count(status.evictable_tokens + status.protected_tokens), "cached tokens"],
    counts.evicted_checkpoints && [count(counts.evicted_checkpoints), "checkpoints evicted"],
    counts.evicted_tokens && [count(counts.evicted_tokens), "tokens evicted"],
    status.disk_limit_bytes && [size(status.disk_bytes), `of ${size(status.disk_limit_bytes)} on disk`],
    status.disk_limit_bytes && [size(status.disk_written_today_bytes), "written today by this run"],
    status.replicas && [count(status.replicas.length), "replicas"],
  ];
  update(byId("figures"), figures.filter(Boolean).map(([value, name]) => make("div", {}, make("b", {}, value), name)));
  const memory = {kv: status.kv_bytes, saved: status.checkpoint_bytes, live: status.live_state_bytes};
  update(byId("memory"), [bar(memory, status.budget_bytes)]);

  byId("causes-section").hidden = !status.causes.length;
  update(byId("causes"), status.causes.slice(0, SHOWN_CAUSES).map(({cause, tokens, requests, advice}) =>
    make("li", {}, make("b", {}, cause), `: ${counted(tokens, "token")} in ${counted(requests, "request")}. `,
      make("span", {class: "note"}, advice))));
}
