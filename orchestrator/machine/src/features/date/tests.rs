use crate::testing::*;

#[test]
fn a_later_day_is_a_notice_and_leaves_the_system_prompt_alone() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("One").reply("Done.").send("Two").reply("Done.");
    assert!(session.system_prompt().contains("The date is Tuesday 2023-11-14 (UTC),"));
    assert!(session.notices("date").is_empty());

    session.wait(seconds(2 * 3_600)).send("Three").reply("Done.").send("Four");
    assert_eq!(session.notices("date"), ["[The date is now Wednesday 2023-11-15 (UTC).]"]);
    assert_eq!(session.count(Kind::ContextOpened), 1);
}

#[test]
fn the_date_is_told_again_after_a_rewind_drops_its_notice() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("One").reply("Done.").wait(seconds(2 * 3_600)).send("Two").reply("Done.");
    session.rewind(1).send("Three");
    assert!(session.sent().iter().any(|line| line.contains("now Wednesday")));
}
