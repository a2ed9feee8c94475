/* Heat flows along a rod, whose cells are split among MPI ranks. A heater at its left end must keep
 * its mean temperature at 60 degrees, while the air around it changes.
 *
 * The lines that join it to paramserver are marked "bridge". */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 8, DECISIONS = 40, SUBSTEPS = 40 };

static void diffuse(double *t, int cells, int rank, int ranks, double heater, double air) {
    int left = rank ? rank - 1 : MPI_PROC_NULL, right = rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL;
    double next[CELLS + 2];
    t[0] = t[1], t[cells + 1] = t[cells]; /* The rod's two ends are insulated. */
    MPI_Sendrecv(&t[1], 1, MPI_DOUBLE, left, 0, &t[cells + 1], 1, MPI_DOUBLE, right, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&t[cells], 1, MPI_DOUBLE, right, 1, &t[0], 1, MPI_DOUBLE, left, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 1; i <= cells; i++)
        next[i] = t[i] + 0.4 * (t[i - 1] - 2 * t[i] + t[i + 1]) + 0.005 * (air - t[i]);
    if (rank == 0) next[1] += 0.04 * heater;
    for (int i = 1; i <= cells; i++) t[i] = next[i];
}

int main(int argc, char **argv) {
    int rank, ranks, seed;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (CELLS % ranks) MPI_Abort(MPI_COMM_WORLD, 2);
    int cells = CELLS / ranks;

    FILE *out = rank ? NULL : fopen(getenv("PARAMSERVER_OBSERVATIONS"), "w"); /* bridge */
    FILE *in = rank ? NULL : fopen(getenv("PARAMSERVER_ACTIONS"), "r");       /* bridge */
    for (;;) { /* MPI is slow to start, so one process plays all episodes.       bridge */
        if (rank == 0 && fscanf(in, "%d", &seed) != 1) seed = -1;             /* bridge */
        MPI_Bcast(&seed, 1, MPI_INT, 0, MPI_COMM_WORLD);                      /* bridge */
        if (seed < 0) break;                                                  /* bridge */
        srand48(seed);
        double t[CELLS + 2], heater = 0, start = 50 + 20 * drand48();
        for (int i = 1; i <= cells; i++) t[i] = start;
        for (int decision = 0; decision <= DECISIONS; decision++) {
            double air = 40 * drand48(), own = 0, mean;
            for (int i = 1; i <= cells; i++) own += t[i] / CELLS;
            MPI_Allreduce(&own, &mean, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            int status = decision == DECISIONS ? 2 : 0;                       /* bridge */
            if (rank == 0) {                                                  /* bridge */
                fprintf(out, "%d %g %g %g %g\n", status, -fabs(mean - 60), mean, air, heater); /* bridge */
                fflush(out);                                                  /* bridge */
                if (!status && fscanf(in, "%lf", &heater) != 1) MPI_Abort(MPI_COMM_WORLD, 1); /* bridge */
            }                                                                 /* bridge */
            for (int i = 0; i < SUBSTEPS && !status; i++) diffuse(t, cells, rank, ranks, heater, air);
        }
    }                                                                         /* bridge */
    MPI_Finalize();
}
