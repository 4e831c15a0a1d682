-- A store as the first release wrote it. Never edit this file: every later release must read it.
PRAGMA application_id = 1416785515;
PRAGMA user_version = 1;
CREATE TABLE records (key TEXT NOT NULL PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);
INSERT INTO records VALUES ('response-input:ann:resp_0123456789abcdef0123456789abcdef', 1e12, CAST('{"version":1,"record":[
  {"type":"message","id":"msg_1","role":"user","content":[{"type":"input_text","text":"Weather?"}]},
  {"type":"reasoning","id":"rs_1","summary":[{"type":"summary_text","text":"Look it up."}]},
  {"type":"function_call","id":"fc_1","status":"completed","call_id":"call_1","name":"weather","arguments":"{}"},
  {"type":"function_call_output","id":"fco_1","call_id":"call_1","output":"Which city?"}]}' AS BLOB));
INSERT INTO records VALUES ('response:ann:resp_0123456789abcdef0123456789abcdef', 1e12, CAST('{"version":1,"record":{
  "id":"resp_0123456789abcdef0123456789abcdef","created_at":1790000000,"status":"completed",
  "echo":{"model":"m","background":false,"tools":[],"tool_choice":"auto","parallel_tool_calls":true},
  "blocks":[{"type":"reasoning","deltas":["Oslo"," then."]},
    {"type":"message","deltas":["Wait"],"logprobs":[{"token":"Wait","logprob":-0.5,"bytes":[87,97,105,116],"top_logprobs":[]}]},
    {"type":"function_call","deltas":["{\"city\":","\"Oslo\"}"],"call_id":"call_2","name":"weather"}],
  "usage":{"input":40,"cached":16,"output":9,"reasoning":2},"completed_at":1790000001}}' AS BLOB));
INSERT INTO records VALUES ('response:ann:resp_11111111111111111111111111111111', 1e12, CAST('{"version":1,"record":{
  "id":"resp_11111111111111111111111111111111","created_at":1790000000,"status":"in_progress",
  "echo":{"background":true},"alive_until":1e12}}' AS BLOB));
INSERT INTO records VALUES ('response:ann:resp_22222222222222222222222222222222', 1e12, CAST('{"version":1,"record":{
  "id":"resp_22222222222222222222222222222222","created_at":1790000000,"status":"failed",
  "echo":{"background":true},"failure":{"code":"server_error","message":"Lost."}}}' AS BLOB));
