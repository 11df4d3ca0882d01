//! Lists every kind of event, work and command, so that a test can require the schedules to reach
//! them all. A feature that has not joined the simulator therefore fails that test.

use std::collections::BTreeSet;

use berth_api::FILE_DESCRIPTOR_SET;
use berth_api::v1::{CheckpointPurpose, Event};
use berth_machine::features::outcomes::CopyTask;
use berth_machine::features::{hooks, mcp, memory, outcomes, skills};
use berth_machine::{Command, FeatureWork, Work};
use prost::Message;
use prost_types::{FieldDescriptorProto, FileDescriptorSet};

use crate::world::World;

/// Defines a list of the patterns' names, and a function from a value to its pattern's name. The
/// function's `match` is exhaustive, so a new variant does not compile until it is in the list.
macro_rules! kinds {
    ($all:ident, $name_of:ident, $type:ty, [$($pattern:pat),* $(,)?]) => {
        const $all: &[&str] = &[$(stringify!($pattern)),*];

        fn $name_of(value: &$type) -> &'static str {
            match value {
                $($pattern => stringify!($pattern)),*
            }
        }
    };
}

kinds!(
    WORK,
    name_of_work,
    Work,
    [
        Work::CallModel,
        Work::SideCall(_),
        Work::RunTool(_),
        Work::StopExecution { .. },
        Work::PlaceSandbox { .. },
        Work::CreateSandbox(_),
        Work::WakeSandbox(_),
        Work::ParkSandbox(_),
        Work::LeaveSandbox(_),
        Work::Checkpoint { purpose: CheckpointPurpose::Progress, .. },
        Work::Checkpoint { .. },
        Work::Feature(_),
    ]
);

kinds!(
    FEATURE_WORK,
    name_of_feature_work,
    FeatureWork,
    [
        FeatureWork::FileDelivery(_),
        FeatureWork::Hooks(hooks::Work::Decide { .. }),
        FeatureWork::Hooks(hooks::Work::Observe { .. }),
        FeatureWork::Mcp(mcp::Work::List { .. }),
        FeatureWork::Mcp(mcp::Work::Call(_)),
        FeatureWork::Memory(memory::Work::Recall(_)),
        FeatureWork::Memory(memory::Work::Remember { .. }),
        FeatureWork::Memory(memory::Work::Call { .. }),
        FeatureWork::MemoryStores(_),
        FeatureWork::Outcomes(outcomes::Work { task: CopyTask::Check(..), .. }),
        FeatureWork::Outcomes(outcomes::Work { task: CopyTask::Amend { .. }, .. }),
        FeatureWork::Outcomes(outcomes::Work { task: CopyTask::Remove, .. }),
        FeatureWork::Skills(skills::Work::Load { .. }),
        FeatureWork::Skills(skills::Work::Propose { .. }),
        FeatureWork::Subagents(_),
        FeatureWork::Resources(_),
        FeatureWork::Surroundings(_),
        FeatureWork::Web(_),
    ]
);

kinds!(
    COMMANDS,
    name_of_command,
    Command,
    [
        Command::Send(_),
        Command::Withdraw(_),
        Command::Interrupt(_),
        Command::CancelCall(_),
        Command::Archive(_),
        Command::Expire(_),
        Command::Park(_),
        Command::Move(_),
        Command::OpenWorkspace(_),
        Command::ChangeWorkspace(_),
        Command::SubmitResult(_),
        Command::ResolveApproval(_),
        Command::AnswerInput(_),
        Command::SetContext(_),
        Command::ChangeResource(_),
        Command::SetModel(_),
        Command::Compact(_),
        Command::ChangeGoal(_),
        Command::Rewind(_),
        Command::Report(_),
        Command::HoldWorkspace(_),
        Command::ReleaseWorkspace(_),
        Command::Save(_),
        Command::Update(_),
    ]
);

/// The kinds of work and of command that one schedule has reached.
#[derive(Default)]
pub struct Reached(BTreeSet<&'static str>);

impl Reached {
    pub fn add_work(&mut self, work: &Work) {
        self.0.insert(name_of_work(work));
        if let Work::Feature(work) = work {
            self.0.insert(name_of_feature_work(&work.into()));
        }
    }

    pub fn add_command(&mut self, command: &Command) {
        self.0.insert(name_of_command(command));
    }
}

/// The kinds that no schedule has reached so far.
pub struct Unreached {
    events: Vec<FieldDescriptorProto>,
    work_and_commands: BTreeSet<&'static str>,
}

impl Unreached {
    pub fn everything() -> Self {
        let files =
            FileDescriptorSet::decode(FILE_DESCRIPTOR_SET).expect("the build wrote it").file;
        let event = files
            .into_iter()
            .filter(|file| file.package() == "berth.v1")
            .flat_map(|file| file.message_type)
            .find(|message| message.name() == "Event")
            .expect("the API has events");
        Self {
            events: event.field.into_iter().filter(|field| field.oneof_index.is_some()).collect(),
            work_and_commands: [WORK, FEATURE_WORK, COMMANDS].concat().into_iter().collect(),
        }
    }

    pub fn remove_those_in(&mut self, world: &World) {
        let numbers: BTreeSet<i32> = world.events().map(field_number).collect();
        self.events.retain(|field| !numbers.contains(&field.number()));
        self.work_and_commands.retain(|name| !world.reached.0.contains(name));
    }

    pub fn names(&self) -> Vec<&str> {
        let events = self.events.iter().map(|field| field.name());
        events.chain(self.work_and_commands.iter().copied()).collect()
    }
}

/// The number of the event's kind in the proto's `oneof`.
fn field_number(event: &Event) -> i32 {
    let bytes = Event { kind: event.kind.clone(), ..Default::default() }.encode_to_vec();
    let key = prost::encoding::decode_key(&mut bytes.as_slice());
    key.expect("every event has a kind").0 as i32
}
