-- The changes to stored conversations, each of them atomic.
-- A conversation's name is the JSON of its owner and its ID.
local action, format = ARGV[1], tonumber(ARGV[2])
if tonumber(redis.call('GET', 'corral:format') or format) > format then
  return redis.error_reply('it holds conversations from a newer Corral; upgrade this one')
end

local function delete(name)
  local head = 'corral:head:' .. name
  local owner, id = unpack(redis.call('HMGET', head, 'owner', 'id'))
  redis.call('ZREM', 'corral:updated', name)
  if not id then return 0 end
  redis.call('ZREM', 'corral:updated:' .. owner, name)
  redis.call('SREM', 'corral:owners:' .. id, owner)
  redis.call('DEL', head, 'corral:turns:' .. name)
  return 1
end

if action == 'time' then
  return redis.call('TIME')[1]
elseif action == 'append' then
  local deadline, name, owner, id, updated, total, head = unpack(ARGV, 3, 9)
  if tonumber(redis.call('TIME')[1]) > tonumber(deadline) then -- the client has been told that it failed
    return redis.error_reply('the turn came too late')
  end
  if redis.call('LLEN', 'corral:turns:' .. name) + #ARGV - 9 ~= tonumber(total) then return 0 end
  while redis.call('ZCOUNT', 'corral:updated', updated, updated) > 0 do
    updated = string.format('%.0f', updated + 1)
  end
  redis.call('SET', 'corral:format', format)
  for i = 10, #ARGV do redis.call('RPUSH', 'corral:turns:' .. name, ARGV[i]) end
  redis.call('HSET', 'corral:head:' .. name, 'owner', owner, 'id', id, 'updated', updated, 'head', head)
  redis.call('ZADD', 'corral:updated', updated, name)
  redis.call('ZADD', 'corral:updated:' .. owner, updated, name)
  redis.call('SADD', 'corral:owners:' .. id, owner)
  return 1
elseif action == 'load' then
  local head = redis.call('HMGET', 'corral:head:' .. ARGV[3], 'head', 'updated')
  return { head, redis.call('LRANGE', 'corral:turns:' .. ARGV[3], 0, -1) }
elseif action == 'delete' then
  return delete(ARGV[3])
elseif action == 'owners' then
  return redis.call('SMEMBERS', 'corral:owners:' .. ARGV[3])
end

-- 'page' and 'prune' both work on the latest ones before a time.
local results = {}
for i, name in ipairs(redis.call('ZREVRANGEBYSCORE', ARGV[3], '(' .. ARGV[4], '-inf', 'LIMIT', 0, ARGV[5])) do
  results[i] = action == 'prune' and delete(name)
    or redis.call('HMGET', 'corral:head:' .. name, 'head', 'updated')
end
return results
