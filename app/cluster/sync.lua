-- Publishes one replica's counts and decides its claims, all in one atomic step.
-- Counts are absolute and only their owner writes them, so a lost or late call leaks nothing.
local request = cjson.decode(ARGV[1])
local mine = request.state
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

-- A store that has lost its data waits for a replica that knows of drains, which a new one does not.
if #request.draining > 0 and redis.call('SETNX', 'corral:alive', 1) == 1 then
  for _, name in ipairs(request.draining) do redis.call('SADD', 'corral:draining', name) end
end
for name, is_draining in pairs(request.drains) do
  redis.call(is_draining and 'SADD' or 'SREM', 'corral:draining', name)
end

local others, held, first_waiter = {}, {}, {}
local stored = redis.call('HGETALL', 'corral:replicas')
for i = 1, #stored, 2 do
  local state = stored[i] ~= mine.replica and cjson.decode(stored[i + 1])
  if state and math.abs(now - state.at) > request.lifetime then -- the clock may have gone back
    redis.call('HDEL', 'corral:replicas', stored[i])
  elseif state then
    table.insert(others, stored[i + 1])
    for key, count in pairs(state.held) do held[key] = (held[key] or 0) + count end
    for key, since in pairs(state.waiting) do
      first_waiter[key] = math.min(since, first_waiter[key] or since)
    end
  end
end

-- 0 grants it, -1 says that it is taken, and more is the seconds until the rate allows it.
local function decide(claim)
  local key = claim.key
  if claim.limit and (held[key] or 0) + (mine.held[key] or 0) >= claim.limit then return -1 end
  if claim.since and (first_waiter[key] or claim.since) < claim.since then return -1 end
  if claim.backend then
    -- Others have loaded the backend since it was chosen, so it may no longer be the best.
    if (held['backend:' .. claim.backend] or 0) > claim.load_seen then return -1 end
    if redis.call('SISMEMBER', 'corral:draining', claim.backend) == 1 then return -1 end
  end
  if claim.per_minute then
    local log = 'corral:rate:' .. key
    if redis.call('LLEN', log) >= claim.per_minute then
      local wait = redis.call('LINDEX', log, claim.per_minute - 1) + 60 - now
      if wait > 0 and wait <= 61 then return math.ceil(wait) end
    end
    redis.call('LPUSH', log, now)
    redis.call('LTRIM', log, 0, claim.per_minute - 1)
    redis.call('EXPIRE', log, 61)
  end
  mine.held[key] = (mine.held[key] or 0) + 1
  if claim.backend then
    mine.held['backend:' .. claim.backend] = (mine.held['backend:' .. claim.backend] or 0) + 1
  end
  mine.waiting[key] = nil
  return 0
end

for _, key in ipairs(request.refunds) do redis.call('LPOP', 'corral:rate:' .. key) end
local verdicts = {}
for i, claim in ipairs(request.claims) do verdicts[i] = decide(claim) end

mine.at = now
local state = cjson.encode(mine)
redis.call('HSET', 'corral:replicas', mine.replica, state)
redis.call('PUBLISH', request.channel, state .. '\n' .. ARGV[2])
return { tostring(now), verdicts, others, redis.call('SMEMBERS', 'corral:draining') }
