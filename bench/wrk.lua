-- Posts request bodies in turn, and prints the totals as one line of JSON.
-- Arguments, in threes: a body's file, the length of its JSON header, and a trace id (each 0 for none).

function init(args)
  local requests = {}
  wrk.method = "POST"
  for i = 1, #args, 3 do
    local file = assert(io.open(args[i], "rb"))
    wrk.body = file:read("*a")
    file:close()
    wrk.headers["Inference-Header-Content-Length"] = args[i + 1] ~= "0" and args[i + 1] or nil
    wrk.headers["traceparent"] = args[i + 2] ~= "0" and args[i + 2] or nil
    requests[#requests + 1] = wrk.format()
  end
  -- Without request(), wrk builds its one request once and never calls Lua again.
  if #requests > 1 then
    local sent = 0
    request = function()
      sent = sent + 1
      return requests[sent % #requests + 1]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests":%d,"duration_us":%d,"p50_us":%d,"p99_us":%d,"refused":%d,"socket_errors":%d}',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
