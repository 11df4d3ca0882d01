//! Tests of the order of a tenant's finished turns.

use super::*;

pub async fn the_turn_feed_skips_nothing_that_commits_late(store: Store) {
    let writers = (0..8).map(async |session| {
        let mut lease = leased_session(&store, &session.to_string()).await;
        for turn in 1..=10 {
            // What follows a turn's end keeps its transaction open for a varying time.
            let ended = Kind::TurnEnded(TurnResult { turn, ..Default::default() });
            let head = store.sessions().summary(&lease.session.id).await.unwrap().last_sequence;
            let later = (0..session).map(|_| Kind::MessageSteered(MessageSteered::default()));
            store
                .log()
                .commit(&mut lease, commit_after(head, [ended].into_iter().chain(later)))
                .await
                .unwrap();
        }
    });
    let reader = async {
        let (mut position, mut last_turns) = (0, [0; 8]);
        while position < 80 {
            for ended in store.turns().ended(&tenant(), position).await.unwrap() {
                let last = &mut last_turns[ended.session_name.parse::<usize>().unwrap()];
                position += 1;
                *last += 1;
                assert_eq!((ended.position, ended.result.turn), (position, *last));
            }
        }
    };
    tokio::join!(join_all(writers), reader);
    assert_eq!(store.turns().last_position(&tenant()).await.unwrap(), 80);
    assert_eq!(store.turns().ended(&"other".into(), 0).await.unwrap(), []);
}
