//! Tests the limits on stored files and on a session's resources.

use serde_json::{Value, json};

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{DAY, KIB, MIB};

const QUOTA: &str = "ResourceExhausted QUOTA_EXCEEDED";

#[tokio::test]
async fn files_and_resources_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let rows = [
        most("filename", KIB, text),
        most("media_type", 256, |n| padded("text/", n, "").into()),
        most("lifetime", 3_650 * DAY, seconds).stated("3650d"),
    ];
    tally.fields(api, "UploadFile", json!({}), rows).await;
    // A size that is allowed is refused only because no data follows.
    let declare = async |size| match api.call("UploadFile", json!({ "size_bytes": size })).await {
        Err(refusal) if refusal.contains("but 0 were sent") => Ok(Value::Null),
        other => other,
    };
    tally.refuses("a file", 500 * MIB, &["size_bytes", "524288000"], declare).await;
    tally.fields(api, "ListFiles", json!({}), [most("file_ids", 100, names)]).await;

    let file_id = api.must("UploadFile", json!({})).await["file"]["file_id"].take();
    let mount = |path: String| json!({ "file_id": file_id, "path": path });
    let rows = [
        most("files[0].path", 512, |n| folder(n).into()),
        most("files[0].path", 255, text),
        most("repository_tokens[0].token", 8 * KIB, text),
        least("repository_tokens[0].token", 8, text),
    ];
    let request = json!({
        "files": [mount("a".into())],
        "repository": { "url": "https://git.test/a" },
        "repository_tokens": [{ "token": "a long token" }],
    });
    tally.fields(api, "CreateSession", request, rows).await;
    let create = async |n| api.call("CreateSession", json!({ "files": list(n, mount) })).await;
    tally.refuses("a new session's files", 500, &["files", "500"], create).await;
    let add = async |n: usize| {
        let session_id = create(n - 1).await?["session"]["session_id"].take();
        let request = json!({ "session_id": session_id, "file": mount("last".into()) });
        api.call("AddSessionFile", request).await
    };
    tally.refuses("a session's files", 500, &["TOO_MANY_FILES", "500"], add).await;

    let fill = async |files: usize, bytes: usize| {
        stack.sql(&format!(
            "DELETE FROM file_uses; DELETE FROM file_chunks; DELETE FROM files;
             WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {files})
             INSERT INTO files (id, tenant, size, expires_at, body) SELECT i, 'default', {bytes}, 9e18, x'' FROM n"
        ));
        api.call("UploadFile", json!({ "data": base64(b"a") })).await
    };
    let bytes = async |n| fill(1, n - 1).await;
    tally.refuses("a tenant's bytes", 100 << 30, &[QUOTA, "107374182400 bytes"], bytes).await;
    let files = async |n| fill(n - 1, 0).await;
    tally.refuses("a tenant's files", 100_000, &[QUOTA, "100000 stored files"], files).await;
}
