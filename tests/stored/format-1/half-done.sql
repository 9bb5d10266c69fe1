PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
PRAGMA application_id = 1634169718;
CREATE TABLE tasks (id TEXT NOT NULL UNIQUE, owner TEXT, revision INTEGER NOT NULL, queued REAL, timer REAL, webhook REAL, record BLOB NOT NULL);
INSERT INTO tasks VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', NULL, 11, NULL, 4951877842.22768, NULL, CAST('{"id":"0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72","agent":"shop","version":"0.1.0","skill":"parked","created":1708277841.6276772,"updated":1708277842.2277179,"owner":"","principal":null,"meta":{},"transport":"test","labels":{},"resumable":true,"status":"input-required","progress":null,"question":{"id":"q2","text":"Which?","schema":{"type":"string"},"expires":4951877842.22768,"offer":null,"refused":null,"refusal":null},"webhooks":[],"revision":11,"seq":11,"asked":2,"attempt":2,"written":4,"unstarted":0,"losses":0,"lease":null,"keep_until":null}' AS BLOB));
INSERT INTO tasks VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', NULL, 5, NULL, 4951877841.638978, NULL, CAST('{"id":"0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9","agent":"shop","version":"0.1.0","skill":"blocking","created":1708277841.6314278,"updated":1708277841.639004,"owner":"","principal":null,"meta":{},"transport":"test","labels":{},"resumable":true,"status":"input-required","progress":null,"question":{"id":"q1","text":"More?","schema":{"type":"integer"},"expires":4951877841.638978,"offer":null,"refused":null,"refusal":null},"webhooks":[],"revision":5,"seq":3,"asked":1,"attempt":1,"written":5,"unstarted":0,"losses":0,"lease":null,"keep_until":null}' AS BLOB));
INSERT INTO tasks VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', NULL, 8, NULL, 1708277858.2384048, NULL, CAST('{"id":"066386300d91fada3af79c9c872e69dcaa84f1d06c8acd","agent":"shop","version":"0.1.0","skill":"half_run","created":1708277843.227127,"updated":1708277843.2290566,"owner":"","principal":null,"meta":{},"transport":"test","labels":{},"resumable":true,"status":"running","progress":null,"question":null,"webhooks":[],"revision":8,"seq":2,"asked":0,"attempt":1,"written":11,"unstarted":0,"losses":0,"lease":1708277858.2384048,"keep_until":null}' AS BLOB));
CREATE INDEX tasks_owner ON tasks (owner, id) WHERE owner IS NOT NULL;
CREATE INDEX tasks_queued ON tasks (queued, id) WHERE queued IS NOT NULL;
CREATE INDEX tasks_timer ON tasks (timer) WHERE timer IS NOT NULL;
CREATE INDEX tasks_webhook ON tasks (webhook) WHERE webhook IS NOT NULL;
CREATE TABLE events (task TEXT, seq INTEGER, kind TEXT NOT NULL, at REAL NOT NULL, data BLOB NOT NULL, PRIMARY KEY (task, seq));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 1, 'status', 1708277841.6277318, CAST('{"status":"queued"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 2, 'status', 1708277841.6301208, CAST('{"status":"running"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 1, 'status', 1708277841.631459, CAST('{"status":"queued"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 2, 'status', 1708277841.6329095, CAST('{"status":"running"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 3, 'chunk', 1708277841.635488, CAST('"held 12A"' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 4, 'ask', 1708277841.6372902, CAST('{"id":"q1","text":"Which?","schema":{"type":"string"},"expires":"2126-12-02T09:37:21.637Z"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 3, 'ask', 1708277841.639004, CAST('{"id":"q1","text":"More?","schema":{"type":"integer"},"expires":"2126-12-02T09:37:21.638Z"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 5, 'answered', 1708277842.221787, CAST('{"question":"q1"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 6, 'status', 1708277842.2217987, CAST('{"status":"queued"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 7, 'restarted', 1708277842.2246306, CAST('{"attempt":2}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 8, 'status', 1708277842.2246382, CAST('{"status":"running"}' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 9, 'chunk', 1708277842.2267103, CAST('"held 12A"' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 10, 'chunk', 1708277842.2276688, CAST('"aisle"' AS BLOB));
INSERT INTO events VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 11, 'ask', 1708277842.2277179, CAST('{"id":"q2","text":"Which?","schema":{"type":"string"},"expires":"2126-12-02T09:37:22.227Z"}' AS BLOB));
INSERT INTO events VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 1, 'status', 1708277843.2272296, CAST('{"status":"queued"}' AS BLOB));
INSERT INTO events VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 2, 'status', 1708277843.2290566, CAST('{"status":"running"}' AS BLOB));
CREATE TABLE entries (task TEXT, name TEXT, value BLOB NOT NULL, PRIMARY KEY (task, name));
INSERT INTO entries VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 'params', CAST('{}' AS BLOB));
INSERT INTO entries VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 'params', CAST('{}' AS BLOB));
INSERT INTO entries VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 'step:78d34a0a4b37876e9b329db022b79bbc:0', CAST('null
"held 12A"' AS BLOB));
INSERT INTO entries VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 'step:2dc8c76861361948053a8e3b6136444d:0', CAST('null
40' AS BLOB));
INSERT INTO entries VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 'ask:8750fac255936d1faf744a238813f805:1', CAST('q1' AS BLOB));
INSERT INTO entries VALUES ('0663862ff538c49fdfe566d73aa2bd669ddde15bab72c9', 'ask:cf4169114f0aaf482bdff6d4f37af199:1', CAST('q1' AS BLOB));
INSERT INTO entries VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 'answer:q1', CAST('"aisle"' AS BLOB));
INSERT INTO entries VALUES ('0663862ff52a1f6e1a34cb0894e17c2b38fab823faed72', 'ask:8750fac255936d1faf744a238813f805:2', CAST('q2' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'params', CAST('{}' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:9858a675694d9efe42b2c9794c33e38b:0', CAST('null
"sent"' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:2e69631186bb93d057b2a205134ea4f2:0', CAST('null
4' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:2e69631186bb93d057b2a205134ea4f2:1', CAST('null
5' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:ddff24a15a83d9386a4dabe390b7e4a4:0', CAST('null
1' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:ddff24a15a83d9386a4dabe390b7e4a4:1', CAST('null
2' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:0fcd976778944f9301588fd60ba2aa67:0', CAST('null
3' AS BLOB));
INSERT INTO entries VALUES ('066386300d91fada3af79c9c872e69dcaa84f1d06c8acd', 'step:0fcd976778944f9301588fd60ba2aa67:2', CAST('null
300' AS BLOB));
CREATE TABLE keys (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE INDEX keys_expires ON keys (expires) WHERE expires IS NOT NULL;
CREATE TABLE changes (number INTEGER PRIMARY KEY, writer BLOB NOT NULL, tasks TEXT NOT NULL);
