//! Moves a session's files with curl, and runs the examples in the README and the guide.

use berth_tests::model::{Model, Reply, Request};
use berth_tests::{Launch, eventually, repository};
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{answer, request, shell};
use crate::sessions::{Stack, create_key};

#[tokio::test]
async fn curl_moves_files_both_ways_and_a_broken_upload_leaves_none() {
    let stack = Stack::start().await;
    let berth = &stack.berth;
    stack.chat("a").create().await;
    let script = r#"files=$BERTH/workspaces/a
        head -c 17000000 /dev/urandom > big; echo '<script>' > 'a page.html'; : > empty
        curl -fsS -T big $files/ | grep -q '"sizeBytes":"17000000"'
        curl -fsS --http2-prior-knowledge $files/big | cmp - big
        curl -fsS -T '{a page.html,empty}' $files/sub/
        curl -fsS $files/sub/empty | cmp - empty
        curl -fsS -T - $files//tmp/piped < 'a page.html' | grep -q '"path":"/tmp/piped"'
        curl -fsS "$files/sub?archive=true" | tar -x
        cmp 'a page.html' 'sub/a page.html'"#;
    shell(berth, script).await;

    let get = |path| request(berth, Method::GET, path);
    let page = get("/workspaces/a/sub/a%20page.html").send().await.unwrap();
    for (name, value) in [
        ("content-type", "application/octet-stream"),
        ("content-disposition", "attachment"),
        ("x-content-type-options", "nosniff"),
        ("content-security-policy", "sandbox; default-src 'none'"),
    ] {
        assert_eq!(page.headers()[name], value);
    }
    assert_eq!(page.text().await.unwrap(), "<script>\n");

    let mut broken = TcpStream::connect(berth.address()).await.unwrap();
    let head = "PUT /workspaces/a/half HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8";
    broken.write_all(format!("{head}\r\nExpect: 100-continue\r\n\r\n").as_bytes()).await.unwrap();
    broken.read_u8().await.unwrap();
    broken.write_all(b"half").await.unwrap();
    drop(broken);
    let has_ended = async || berth.metrics().await.contains("berth_rpc_in_flight 0").then_some(());
    eventually("the upload's end", has_ended).await;

    let put = |path| request(berth, Method::PUT, path).body("new");
    for (call, code) in [
        (get("/workspaces/a/half"), 404),
        (get("/workspaces/absent/big"), 404),
        (get("/workspaces/a/sub"), 400),
        (get("/workspaces/a/a%00b"), 400),
        (get("/workspaces/a/big?archve=true"), 400),
        (put("/workspaces/a/"), 400),
        (put("/workspaces/a/big").header("content-range", "bytes 1-3/4"), 400),
    ] {
        let (status, error) = answer(call).await;
        assert_eq!(status, code, "{error}");
    }

    let (reader, stranger) =
        (create_key(berth, "default", "read"), create_key(berth, "other", "admin"));
    let file = "/workspaces/a/sub/empty";
    for (call, code) in [
        (get(file), 401),
        (put(file), 401),
        (put(file).bearer_auth(&reader), 403),
        (get(file).bearer_auth(&stranger), 404),
        (put(file).bearer_auth(&stranger), 404),
        (get(file).bearer_auth(&reader), 200),
    ] {
        assert_eq!(call.send().await.unwrap().status(), code);
    }
}

#[tokio::test]
async fn the_curl_examples_work_as_written() {
    let script = |request: &Request| match request.last_result() {
        Some(result) => Reply::text(result),
        None => Reply::bash("echo 2 3 5 7 11 | tee primes.txt"),
    };
    let stack = Stack::of(Model::start(script).await, Launch::sandbox(), |launch| launch).await;
    for (page, expected) in [
        ("README.md", &[r#""success":true"#][..]),
        (
            "docs/guides/http.md",
            &["2 3 5 7 11", "SESSION_NOT_FOUND", r#""exitCode":3"#, "sizeBytes", "openapi"],
        ),
    ] {
        let text = std::fs::read_to_string(repository().join(page)).unwrap();
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        let is_example = |block: &&str| block.lines().any(|line| line.trim().starts_with("curl "));
        let script = String::from_iter(blocks.filter(is_example));
        let script = script.replace("127.0.0.1:7420", &stack.berth.address().to_string());
        let output = shell(&stack.berth, &script).await;
        assert!(expected.iter().all(|text| output.contains(text)), "{page}: {output:.3000}");
    }
}
