-- Adds one batch of usage, once however often it is sent.
local prefix, batch = ARGV[1], cjson.decode(ARGV[2])
local last = prefix .. 'last-batch:' .. batch.writer
if redis.call('GET', last) == batch.id then return end
redis.call('SET', last, batch.id, 'EX', 86400)

for _, row in ipairs(batch.usage) do
  redis.call('ZADD', prefix .. 'hours', row.hour, row.hour)
  for index, count in ipairs(row.counts) do
    if count ~= '0' then redis.call('HINCRBY', prefix .. 'usage:' .. row.hour, index .. row.key, count) end
  end
end
for _, row in ipairs(batch.spent) do
  redis.call('HINCRBY', prefix .. 'spent:' .. row.day, row.key, row.tokens)
  redis.call('EXPIRE', prefix .. 'spent:' .. row.day, 2 * 86400)
end
