// Threads that share out numbered tasks. The caller is one of them.
#pragma once

struct team;
typedef void task_function(const void *job, int task, int thread);

struct team *team_create(int threads);
void team_destroy(struct team *team);
int team_size(const struct team *team);

// Runs every task in [0, tasks) once, and returns when all are done.
void team_run(struct team *team, task_function *function, const void *job, int tasks);
