//! Tests tool calls from a cell, which the client that streams the cell answers.

use super::*;

/// Starts or resumes the cell, and returns the update that ends the stream.
async fn step(sandbox: &Fixture, cell: &RunPythonRequest, answer: Option<ToolAnswer>) -> Update {
    let request = StreamExecutionRequest {
        execution: Some(Execution::Python(cell.clone())),
        tools: vec!["look-up".into()],
        answer,
        ..Default::default()
    };
    let mut updates = sandbox.api().stream_execution(request).await.unwrap().into_inner();
    let mut last = None;
    while let Some(response) = updates.message().await.unwrap() {
        last = response.update;
    }
    last.unwrap()
}

fn asks(index: i32, arguments_json: &str) -> Update {
    Update::ToolRequest(ToolRequest {
        index,
        name: "look-up".into(),
        arguments_json: arguments_json.into(),
    })
}

fn answer(index: i32, text: &str, is_error: bool) -> Option<ToolAnswer> {
    Some(ToolAnswer { index, text: text.into(), is_error })
}

#[tokio::test]
async fn each_call_waits_for_its_own_answer_even_across_a_restart() {
    let mut sandbox = Fixture::start().await;
    let code = "first = tools.look_up(n=1)
try: tools.look_up(after=first)
except ToolError as error: second = str(error)
first, second";
    let cell = request!(RunPythonRequest { code: code, execution_id: "cell" });
    assert_eq!(step(&sandbox, &cell, None).await, asks(1, r#"{"n": 1}"#));
    sandbox.kill_and_restart_service().await;
    assert_eq!(step(&sandbox, &cell, None).await, asks(1, r#"{"n": 1}"#));

    let second = asks(2, r#"{"after": "one"}"#);
    assert_eq!(step(&sandbox, &cell, answer(1, "one", false)).await, second);
    assert_eq!(step(&sandbox, &cell, answer(1, "a repeat", false)).await, second);
    let result = RunPythonResponse {
        result: "('one', 'refusé')".into(),
        execution_id: "cell".into(),
        ..Default::default()
    };
    assert_eq!(step(&sandbox, &cell, answer(2, "refusé", true)).await, Update::Python(result));
    assert_eq!(sandbox.py("tools.look_up()").await.error.unwrap().name, "AttributeError");
}

#[tokio::test]
async fn a_call_that_cannot_be_made_raises_and_one_that_waits_can_be_cancelled() {
    let sandbox = Fixture::start().await;
    let mistakes = [
        ("tools.other()", "AttributeError"),
        ("tools.look_up(1)", "TypeError"),
        ("tools.look_up(n=object())", "TypeError"),
        ("tools.look_up(text='x' * (1 << 20))", "ToolError"),
    ];
    for (code, name) in mistakes {
        let ended = step(&sandbox, &request!(RunPythonRequest { code: code }), None).await;
        let Update::Python(result) = ended else { panic!("{code} made a call") };
        assert_eq!(result.error.unwrap().name, name, "{code}");
    }

    let cell =
        request!(RunPythonRequest { code: "x = 1; x = tools.look_up()", execution_id: "cell" });
    assert_eq!(step(&sandbox, &cell, None).await, asks(1, "{}"));
    sandbox.cancel("cell").await;
    let late = step(&sandbox, &cell, answer(1, "late", false)).await;
    assert!(matches!(&late, Update::Python(result) if result.cancelled), "{late:?}");
    assert_eq!(sandbox.py("x").await.result, "1");
}
