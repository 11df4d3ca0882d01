//! Composes the core and the features into a session. This is the only list of features.
//!
//! The core asks features in the order of the list, and at a [`Boundary`] the first one that has
//! something to do wins. Most features are independent of each other. These are not:
//!
//! - `loop_detection` comes first, so that a turn that is stuck stops before anything is spent on it.
//! - `session_budget` comes next, so that nothing is prepared or graded once the money is gone.
//! - Notices reach the model in list order: background (`surroundings`, `memory`, `named_context`)
//!   comes before the task (`goals`, `task_frame`), and that before what counts as done (`outcomes`,
//!   `structured_output`).
//! - An answer meets the cheapest checks first. `follow_up`, `subagents` and `goals` say that the
//!   agent has not finished, so nothing grades the answer or calls a hook about it.
//! - `hooks` comes after `policy`, so a hook's reason is the one given when both refuse a call. It
//!   comes after `outcomes`, so output hooks see only an answer that has passed its evaluation.
//! - `structured_output` comes after `guardrails`, so that it checks the rewritten answer.
//! - `repair` comes after every feature that reads the turn's messages, which it may take out.
//! - `compaction` comes last, since it measures the request after every notice has been added.
//!
//! [`Boundary`]: crate::core::feature::Boundary

use std::sync::LazyLock;

use crate::core::effect::{AnyResult, AnyWork, EffectResult};
use crate::core::history::{Search, Target};
use crate::core::tools::{self, Tool};
use crate::core::{Machine, State};
use crate::{features, format1};

/// Each line is `folder::Type`, then the names of the feature's work and result types if it has them.
macro_rules! compose {
    ($($folder:ident::$name:ident $({ $work:ident $(, $result:ident)? })?,)*) => {
        static MACHINE: Machine = Machine {
            features: &[$(&features::$folder::$name),*],
            upgrade: format1::upgrade,
        };

        /// The work of every feature, so that whoever performs it can match exhaustively.
        #[derive(Clone, Debug, PartialEq)]
        pub enum FeatureWork {
            $($($name(features::$folder::$work),)?)*
        }

        /// Every feature's own results.
        #[derive(Clone, Debug, PartialEq)]
        pub enum FeatureResult {
            $($($($name(features::$folder::$result),)?)?)*
        }

        impl From<&AnyWork> for FeatureWork {
            fn from(work: &AnyWork) -> Self {
                $($(if let Some(work) = work.get::<features::$folder::$work>() {
                    return Self::$name(work.clone());
                })?)*
                unreachable!("session.rs does not list the type of {work:?}")
            }
        }

        impl From<&AnyResult> for FeatureResult {
            fn from(result: &AnyResult) -> Self {
                $($($(if let Some(result) = result.get::<features::$folder::$result>() {
                    return Self::$name(result.clone());
                })?)?)*
                unreachable!("session.rs does not list the type of {result:?}")
            }
        }

        impl From<FeatureResult> for AnyResult {
            fn from(result: FeatureResult) -> Self {
                match result {
                    $($($(FeatureResult::$name(result) => {
                        <Self as From<features::$folder::$result>>::from(result)
                    })?)?)*
                }
            }
        }
    };
}

impl From<FeatureResult> for EffectResult {
    fn from(result: FeatureResult) -> Self {
        Self::Feature(result.into())
    }
}

compose! {
    loop_detection::LoopDetection,
    session_budget::SessionBudgets,
    follow_up::FollowUp,
    surroundings::Surroundings { Work, WorkResult },
    date::Date,
    memory::Memory { Work, WorkResult },
    memory_stores::MemoryStores { Work, WorkResult },
    named_context::NamedContext,
    placeholders::Placeholders,
    job_upkeep::JobUpkeep,
    resources::Resources { Work, WorkResult },
    file_delivery::FileDelivery { Work, WorkResult },
    skills::Skills { Work, WorkResult },
    subagents::Subagents { Work, WorkResult },
    goals::Goals,
    todo_list::TodoList,
    task_frame::TaskFrames,
    round_robin::RoundRobin,
    mcp::Mcp { Work, WorkResult },
    web::Web { Work },
    policy::Policies,
    outcomes::Outcomes { Work, WorkResult },
    guardrails::Guardrails,
    structured_output::StructuredOutput,
    hooks::Hooks { Work, WorkResult },
    nudges::Nudges,
    repair::Repairs,
    compaction::Compaction,
    turn_status::TurnStatus,
}

impl State {
    /// The state before the first event.
    pub fn new(id: impl Into<String>) -> Self {
        Self::empty(&MACHINE, id.into())
    }
}

impl Search {
    pub fn new(target: Target) -> Self {
        Self::over(State::new(""), target)
    }
}

/// Every tool that Berth defines, whether or not a given session can use it.
pub fn built_in_tools() -> &'static [Tool] {
    static ALL: LazyLock<Vec<Tool>> = LazyLock::new(|| tools::built_in(MACHINE.features));
    &ALL
}

pub fn built_in_tool(name: &str) -> Option<&'static Tool> {
    built_in_tools().iter().find(|tool| tool.name() == name)
}
