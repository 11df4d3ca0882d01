//! A cell's calls to its caller's tools. Only one is open at a time, and the cell's timeout is
//! suspended while it is.

use berth_wire::message::{ToolAnswer, ToolRequest};

use super::Execution;

#[derive(Default)]
pub struct Requests {
    made: u32,
    pub open: Option<ToolRequest>,
    answer: Option<ToolAnswer>,
}

impl Execution {
    /// Opens a tool call, and waits for any current or future follower to answer it.
    pub async fn ask(&self, name: String, arguments_json: String) -> ToolAnswer {
        let index = self.state.borrow().requests.made + 1;
        let open = (!self.is_stopped()).then_some(ToolRequest { index, name, arguments_json });
        self.update(|state| state.requests = Requests { made: index, open, answer: None });
        self.wait_for(|state| state.requests.open.is_none().then_some(())).await;
        let stopped = || ToolAnswer { index, text: "the cell was stopped".into(), is_error: true };
        self.state.borrow_mut().requests.answer.take().unwrap_or_else(stopped)
    }

    /// Answers the open tool call. An answer to any other is a duplicate, and is ignored.
    pub fn answer(&self, answer: ToolAnswer) {
        self.update(|state| {
            if state.requests.open.take_if(|open| open.index == answer.index).is_some() {
                state.requests.answer = Some(answer);
            }
        });
    }
}
