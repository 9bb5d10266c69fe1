-- A store of format 1 with one parked task. Later versions must go on reading it, so it never changes.
PRAGMA user_version = 1;
PRAGMA application_id = 1634169718;
BEGIN TRANSACTION;
CREATE TABLE changes (number INTEGER PRIMARY KEY, writer BLOB NOT NULL, tasks TEXT NOT NULL);
CREATE TABLE entries (task TEXT, name TEXT, value BLOB NOT NULL, PRIMARY KEY (task, name));
INSERT INTO "entries" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e','params',CAST('{"doc":"notes"}' AS BLOB));
INSERT INTO "entries" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e','step:a12761e1a2542b1cd308a52b7f67f90f:0',CAST('null
["dict",[["words",["tuple",[1,2]]]],"dict"]' AS BLOB));
INSERT INTO "entries" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e','ask:666a919bec5eda8c6906dfa9571a00cf:1',CAST('q1' AS BLOB));
CREATE TABLE events (task TEXT, seq INTEGER, kind TEXT NOT NULL, at REAL NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (task, seq));
INSERT INTO "events" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e',1,'status',1.79818186325331497189e+09,CAST('{"status":"queued"}' AS BLOB));
INSERT INTO "events" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e',2,'status',1.79818186325603199e+09,CAST('{"status":"running"}' AS BLOB));
INSERT INTO "events" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e',3,'ask',1.79818186326526665685e+09,CAST('{"id":"q1","text":"Tone?","schema":{"type":"string"},"expires":"2126-12-01T06:57:43.265Z"}' AS BLOB));
CREATE TABLE keys (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE TABLE tasks (id TEXT NOT NULL UNIQUE, owner TEXT, revision INTEGER NOT NULL,
        queued REAL, timer REAL, webhook REAL, record BLOB NOT NULL);
INSERT INTO "tasks" VALUES('06636fd73364eccb678287d7f6b33f0623d48b2159a57e',NULL,5,NULL,4.95178186326521110535e+09,NULL,CAST('{"id":"06636fd73364eccb678287d7f6b33f0623d48b2159a57e","agent":"sample","version":"0.1.0","skill":"review","created":1798181863.2532258,"updated":1798181863.2652667,"owner":"","principal":null,"meta":{},"transport":"http","labels":{},"resumable":true,"status":"input-required","progress":null,"question":{"id":"q1","text":"Tone?","schema":{"type":"string"},"expires":4951781863.265211,"offer":null,"refused":null,"refusal":null},"webhooks":[],"revision":5,"seq":3,"asked":1,"attempt":1,"written":7,"unstarted":0,"losses":0,"lease":null,"keep_until":null}' AS BLOB));
CREATE INDEX tasks_owner ON tasks (owner, id) WHERE owner IS NOT NULL;
CREATE INDEX tasks_queued ON tasks (queued, id) WHERE queued IS NOT NULL;
CREATE INDEX tasks_timer ON tasks (timer) WHERE timer IS NOT NULL;
CREATE INDEX tasks_webhook ON tasks (webhook) WHERE webhook IS NOT NULL;
CREATE INDEX keys_expires ON keys (expires) WHERE expires IS NOT NULL;
COMMIT;
