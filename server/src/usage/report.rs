//! Sums up the accounts of a period, as far as the caller may know them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use headroom_proto::{invalid, v1};
use headroom_store::StoreError;
use headroom_support::blocking;

use super::{Accounts, Names, add, persistence::DAYS_KEPT, today};
use crate::auth::{Grant, Permission};

/// A report is refused if its period has more combinations of a user, an instance and a pool than this.
const MAX_REPORT_ROWS: usize = 200_000;

impl Accounts {
    /// Returns the rows of a report, with the most CPU time first. The caller sees their own usage, and all usage of the
    /// instances that they are an admin of.
    pub async fn report(
        &self,
        caller: Arc<Grant>,
        request: v1::GetUsageRequest,
    ) -> Result<Vec<v1::UsageRow>, StoreError> {
        let days = request.first_day.max(today().saturating_sub(DAYS_KEPT))..=request.last_day.min(today());
        if days.contains(&today()) {
            self.sample_storage().await?;
        }
        self.save().await?;
        let add_row = |totals: &mut HashMap<Names, v1::UsageRow>, _: &[u8], mut row: v1::UsageRow| {
            if totals.len() <= MAX_REPORT_ROWS {
                add(
                    totals
                        .entry([&mut row.user, &mut row.instance, &mut row.pool].map(std::mem::take))
                        .or_default(),
                    &row,
                );
            }
        };
        let totals = self.fold(days, HashMap::new(), add_row).await?;
        if totals.len() > MAX_REPORT_ROWS {
            return Err(invalid!("that period has over {MAX_REPORT_ROWS} rows. Choose a shorter one").into());
        }
        Ok(blocking(move || sum_up(totals, &caller, &request)).await?)
    }
}

/// Gives the storage of each instance to the rows that used that instance: equal parts to its users, and of each user's
/// part equal parts to their pools. An instance that no one used keeps its own row.
fn spread_storage(totals: &mut HashMap<Names, v1::UsageRow>) {
    let mut users = HashMap::<String, BTreeMap<String, BTreeSet<String>>>::new();
    for [user, instance, pool] in totals.keys().filter(|[user, ..]| !user.is_empty()).cloned() {
        users.entry(instance).or_default().entry(user).or_default().insert(pool);
    }
    for (instance, users) in users {
        let stored = totals
            .remove(&[String::new(), instance.clone(), String::new()])
            .unwrap_or_default()
            .storage_bytes;
        for (user, pools) in &users {
            for pool in pools {
                let row = totals.entry([user, &instance, pool].map(String::clone)).or_default();
                row.storage_bytes = stored / (users.len() * pools.len()) as u64;
            }
        }
    }
}

fn sum_up(
    mut totals: HashMap<Names, v1::UsageRow>,
    caller: &Grant,
    request: &v1::GetUsageRequest,
) -> Vec<v1::UsageRow> {
    spread_storage(&mut totals);
    let mut report = BTreeMap::<Names, v1::UsageRow>::new();
    for ([mut user, instance, pool], row) in totals {
        let is_wanted = request.instance.as_ref().is_none_or(|wanted| *wanted == instance);
        if !is_wanted || *caller.user != user && !caller.may(Permission::Manage, &instance) {
            continue;
        }
        caller.redact(&mut user);
        let names = [(user, request.by_user), (instance, request.by_instance), (pool, request.by_pool)];
        let sum = report
            .entry(names.map(|(name, is_kept)| if is_kept { name } else { String::new() }))
            .or_default();
        // The storage of different rows adds up, unlike that of one row on different days.
        let storage_bytes = sum.storage_bytes + row.storage_bytes;
        add(sum, &v1::UsageRow { storage_bytes, ..row });
    }
    let mut rows: Vec<_> = report
        .into_iter()
        .map(|([user, instance, pool], row)| v1::UsageRow { user, instance, pool, ..row })
        .collect();
    rows.sort_by(|a, b| b.cpu_hours.total_cmp(&a.cpu_hours));
    rows
}
