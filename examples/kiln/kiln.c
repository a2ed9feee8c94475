/* A kiln makes more the hotter it runs, and its lining wears with the square of that. The price of
 * what it makes changes every hour. An episode is a day.
 *
 * The lines that join it to paramserver are marked "bridge". */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    FILE *out = fopen(getenv("PARAMSERVER_OBSERVATIONS"), "w"); /* bridge */
    FILE *in = fopen(getenv("PARAMSERVER_ACTIONS"), "r");       /* bridge */
    srand48(atoi(getenv("PARAMSERVER_SEED")));                  /* bridge */
    double degrees = 900 + 100 * drand48(), price, gas, profit = 0, wear = 0;
    for (int hour = 0; hour <= 24; hour++) {
        price = 300 * pow(drand48(), 2);
        int status = hour == 24 ? 2 : 0;                                            /* bridge */
        fprintf(out, "%d %g %g %g %g\n", status, profit, degrees, price, wear);     /* bridge */
        fflush(out);                                                                /* bridge */
        if (status || fscanf(in, "%lf", &gas) != 1) break;                          /* bridge */
        degrees += 0.8 * (800 + 4 * gas - degrees);
        double tonnes = (degrees - 800) / 150;
        profit = price * tonnes, wear = tonnes * tonnes;
    }
}
