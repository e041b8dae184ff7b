//! These tests check how users share a pool.

use super::*;

impl TestFarm {
    fn submit_many(&mut self, user: &User, count: usize, memory: u64) -> Vec<JobId> {
        (0..count)
            .map(|_| self.submit(JobSpec { user: user.clone(), ..guessed_job(&user.name, memory) }))
            .collect()
    }

    fn running_for(&self, name: &str) -> usize {
        self.placements().split(' ').filter(|run| run.starts_with(name)).count()
    }

    /// Finishes the run that began first, `times` times.
    fn finish_oldest(&mut self, times: usize) {
        for _ in 0..times {
            self.finish(*self.running.iter().min_by_key(|(_, (_, lease))| *lease).unwrap().0);
        }
    }
}

#[test]
fn a_new_user_gets_the_next_free_slot() {
    for slots in [1, 8] {
        let mut farm = TestFarm::new(&[(16_000, slots)]);
        for _ in 0..5000 {
            farm.submit(JobSpec {
                user: user("early", 100),
                priority: -9,
                ..measured_job("early", 100, 600)
            });
        }
        // Neither weight, priority, length nor age counts against the new user.
        farm.advance(700);
        let first = farm.submit_many(&user("late", 1), 1, 100)[0];
        farm.finish_oldest(1);
        assert!(farm.running.contains_key(&first), "{}", farm.placements());
    }
}

#[test]
fn a_new_user_who_wants_another_users_last_action_need_not_wait_for_the_rest() {
    let mut farm = TestFarm::new(&[(16_000, 2)]);
    let job = farm.submit_many(&user("early", 1), 100, 100)[99];
    farm.handle(Event::Reprioritize { job, priority: 0, user: user("late", 1) });
    farm.finish_oldest(1);
    assert!(farm.running.contains_key(&job));
}

#[test]
fn slots_go_by_weight_and_none_is_left_idle() {
    let mut farm = TestFarm::new(&[(64_000, 6), (64_000, 6)]);
    farm.submit_many(&user("one", 1), 200, 100);
    assert_eq!(farm.running_for("one"), 12);
    farm.submit_many(&user("three", 3), 200, 100);
    farm.finish_oldest(60);
    assert_eq!((farm.running_for("one"), farm.running_for("three")), (3, 9));
}

#[test]
fn a_users_share_is_that_of_the_dominant_resource() {
    let mut farm = TestFarm::new(&[(100_000, 10)]);
    farm.submit_many(&user("light", 1), 200, 100);
    farm.submit_many(&user("heavy", 1), 200, 39_000);
    farm.finish_oldest(60);
    // The light user has 80% of the slots, and the heavy user has 78% of the memory.
    assert_eq!((farm.running_for("light"), farm.running_for("heavy")), (8, 2));
}

#[test]
fn users_who_come_and_go_cannot_starve_one_who_stays() {
    let mut farm = TestFarm::new(&[(1000, 1)]);
    let steady = farm.submit_many(&user("steady", 1), 5, 100);
    for round in 0..20 {
        for name in ["a", "b"] {
            if farm.scheduler.accounts.iter().all(|(present, _)| **present != *name) {
                farm.submit_many(&user(name, 1), 1, 100);
            }
        }
        farm.finish_oldest(1);
        assert!(round < 3 || farm.endings.contains_key(&steady[1]), "round {round}");
    }
}
