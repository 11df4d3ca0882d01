//! Produces each turn's log lines, metrics and trace span. It reads only committed events, so it
//! never reports something that a crash could undo.

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, TurnResult};
use berth_machine::State;
use berth_shared::telemetry;
use tracing::{Span, field, info_span};

use crate::ids::SessionKey;

pub struct Observer {
    session: SessionKey,
    turn: Option<(i32, Span)>,
}

impl Observer {
    pub fn new(session: &SessionKey, state: &State) -> Self {
        let mut observer = Self { session: session.clone(), turn: None };
        observer.committed(state, &[]);
        metrics::counter!("berth_leases_acquired_total").increment(1);
        if observer.turn.is_some() {
            metrics::counter!("berth_turns_resumed_total").increment(1);
            tracing::info!(parent: observer.span(), "resuming a turn");
        }
        observer
    }

    pub fn committed(&mut self, state: &State, events: &[Event]) {
        for event in events {
            if let Some(Kind::TurnEnded(result)) = &event.kind {
                self.ended(result);
            }
        }
        if self.turn.is_none()
            && let Some(turn) = state.running_turn()
        {
            let agent = state.agent_id();
            let (request_id, traceparent) = state.origin().unwrap_or_default();
            let span = info_span!(parent: None, "invoke_agent",
                otel.name = format!("invoke_agent {agent}"),
                otel.status_code = field::Empty,
                error.type = field::Empty,
                gen_ai.operation.name = "invoke_agent",
                gen_ai.agent.id = agent,
                gen_ai.conversation.id = &*self.session.name,
                tenant = &*self.session.tenant,
                session_id = &*self.session.name,
                request_id,
                turn,
            );
            telemetry::set_parent(&span, traceparent);
            self.turn = Some((turn, span));
        }
    }

    /// The parent span for an effect that starts now.
    pub fn span(&self) -> Span {
        match &self.turn {
            Some((_, span)) => span.clone(),
            None => info_span!(parent: None, "tend_sandbox",
                tenant = &*self.session.tenant,
                session_id = &*self.session.name,
            ),
        }
    }

    fn ended(&mut self, result: &TurnResult) {
        let stop_reason =
            result.stop_reason().as_str_name().trim_start_matches("STOP_REASON_").to_lowercase();
        let span = self.span();
        self.turn.take_if(|(turn, _)| *turn == result.turn);
        if !result.success {
            span.record("otel.status_code", "error").record("error.type", &stop_reason);
        }
        tracing::info!(parent: &span, stop_reason, steps = result.steps, "turn ended");
        let time = result.execution_time.and_then(|time| std::time::Duration::try_from(time).ok());
        metrics::histogram!("berth_turn_seconds").record(time.unwrap_or_default());
        metrics::counter!("berth_turns_total", "stop_reason" => stop_reason).increment(1);
    }
}
